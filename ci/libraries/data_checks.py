"""Judges the results of the runs in ci/libraries/data."""

import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree


def embeddings(folder, output):
    """Every word is there once, and the vectors are those that the model gives by itself."""
    import numpy as np
    import pyarrow.parquet
    from sentence_transformers import SentenceTransformer

    table = pyarrow.parquet.read_table(output).sort_by([("number", "ascending")])
    paths, texts = table["path"].to_pylist(), table["text"].to_pylist()
    found = {path: [] for path in paths}
    for path, text in zip(paths, texts, strict=True):
        found[path] += text.split()
    assert found == {str(p): p.read_text("utf-8").split() for p in Path(folder).rglob("*.md")}

    vectors = table["embedding"].combine_chunks().to_numpy_ndarray()
    assert vectors.shape == (len(table), 384)
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    np.testing.assert_allclose(vectors[::25], model.encode(texts[::25]), atol=1e-4)
    nearest = paths[np.argmax(vectors @ model.encode("Start a cluster with sbatch under Slurm"))]
    assert Path(nearest).name == "slurm.md", nearest
    print(f"{len(table)} paragraphs of {len(found)} files have the right vectors.")


def fugue(on_ray, on_raylite):
    """Take two of pytest's JUnit reports. What passes in the first must pass in the second."""
    runs = {}
    for engine, path in ("ray", on_ray), ("raylite", on_raylite):
        suite = ElementTree.parse(path).find("testsuite")
        assert suite.find("properties/property[@name='engine']").get("value") == engine
        runs[engine] = {
            f"{case.get('classname')}.{case.get('name')}": next((x.tag for x in case), "passed")
            for case in suite.iter("testcase")
        }
        print(f"{engine:8}", dict(Counter(runs[engine].values())), f"in {suite.get('time')} s")
    passed = [name for name, outcome in runs["ray"].items() if outcome == "passed"]
    assert len(passed) > len(runs["ray"]) / 2, "Most tests fail on Ray, so this shows little."
    if worse := [name for name in passed if runs["raylite"].get(name) != "passed"]:
        sys.exit("\n  ".join(["These pass on Ray, and not on raylite:", *worse]))


if __name__ == "__main__":
    {"embeddings": embeddings, "fugue": fugue}[sys.argv[1]](*sys.argv[2:])
