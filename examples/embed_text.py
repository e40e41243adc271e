"""Embeds each paragraph in a folder of text files, and writes the vectors as Parquet.

It needs raylite's `data` extra and sentence-transformers. The first run downloads the model.
"""

import argparse
import os
import re

import raylite as ray

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def paragraphs(file, max_words):
    """The model ignores what is past its limit of tokens, so a long paragraph becomes several."""
    text = file["bytes"].decode("utf-8-sig", "replace")
    pieces = (
        words[start : start + max_words]
        for words in map(str.split, re.split(r"\n\s*\n", text))
        for start in range(0, len(words), max_words)
    )
    for number, words in enumerate(pieces):
        yield {"path": file["path"], "number": number, "text": " ".join(words)}


class Embedder:
    """Each actor loads the model once."""

    def __init__(self, model):
        from sentence_transformers import SentenceTransformer

        self.model = SentenceTransformer(model)

    def __call__(self, batch):
        vectors = self.model.encode(list(batch["text"]), normalize_embeddings=True)
        return {**batch, "embedding": vectors}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="is searched for .txt, .md and .rst files")
    parser.add_argument("output", help="a new folder for the Parquet files")
    parser.add_argument("--model", default=MODEL, help=f"a name or a folder (default: {MODEL})")
    parser.add_argument("--max-words", type=int, default=100, help="in a row (default: 100)")
    options = parser.parse_args()
    if not os.path.isdir(options.folder):
        parser.error(f"{options.folder} is not a folder")
    if os.path.exists(options.output):
        parser.error(f"{options.output} exists already")
    if options.max_words < 1:
        parser.error("--max-words must be at least 1")

    ray.init()
    resources = ray.cluster_resources()
    gpus = int(resources.get("GPU", 0))
    files = ray.data.read_binary_files(
        options.folder, include_paths=True, file_extensions=["txt", "md", "rst"]
    )
    files.flat_map(paragraphs, fn_args=[options.max_words]).map_batches(
        Embedder,
        fn_constructor_args=[options.model],
        batch_size=256,
        num_gpus=min(gpus, 1),
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=gpus or int(resources["CPU"])),
    ).write_parquet(options.output)
    print(f"Wrote {ray.data.read_parquet(options.output).count():,} embeddings to {options.output}")


if __name__ == "__main__":
    main()
