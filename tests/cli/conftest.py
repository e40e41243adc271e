from support.cluster_fixtures import check_empty, cluster, folder, machine, network  # noqa: F401
