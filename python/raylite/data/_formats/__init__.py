"""The formats that come with raylite.data, each as a datasource and a datasink."""
