"""What is said of Ray Data's connectors to particular services and libraries, which stay out."""

from raylite._base.extras import LeftOut

_CONNECTORS = (
    "audio avro bigquery clickhouse daft databricks_tables delta delta_sharing_tables hive hudi "
    "iceberg kafka lance lerobot mars mcap mongo orc snowflake spark tf tfrecords turbopuffer "
    "unity_catalog videos webdataset zarr"
)


def absent(owner: str, name: str) -> AttributeError:
    verb, _, rest = name.partition("_")
    if verb not in ("read", "from", "write", "to") or rest not in _CONNECTORS.split():
        return AttributeError(f"{owner} has no attribute {name!r}")
    remedy = "Datasink for write_datasink" if verb in ("write", "to") else "Datasource to read"
    return LeftOut(
        f"raylite.data has no connectors to particular services, libraries or further formats, and "
        f"so no {name}. "
        f"Go through Parquet or Arrow, or write a {remedy}."
    )
