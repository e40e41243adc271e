from support.cluster_fixtures import check_empty, cluster, folder, machine  # noqa: F401
