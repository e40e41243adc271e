"""Serves sentence embeddings, in batches. The model is downloaded at the first start.

pip install 'raylite[serve]' fastapi sentence-transformers
raylite serve run --app-dir examples serve_embeddings:app
curl localhost:8000/embed -H 'content-type: application/json' -d '{"text": "A cat sleeps."}'
"""

import asyncio

from fastapi import FastAPI
from pydantic import BaseModel

from raylite import serve

api = FastAPI()


class Sentence(BaseModel):
    text: str


# A batch can hold only requests that the replica has admitted, so it admits two batches' worth.
@serve.deployment(max_ongoing_requests=64)
@serve.ingress(api)
class Embedder:
    def __init__(self, model_name):
        from sentence_transformers import SentenceTransformer

        self.model = SentenceTransformer(model_name)

    @serve.batch(max_batch_size=32, batch_wait_timeout_s=0.005)
    async def encode(self, texts):
        # On a thread, so that the replica gathers the next batch meanwhile.
        vectors = await asyncio.to_thread(self.model.encode, texts, normalize_embeddings=True)
        return [{"embedding": vector.tolist(), "batch_size": len(texts)} for vector in vectors]

    @api.post("/embed")
    async def embed(self, sentence: Sentence):
        return await self.encode(sentence.text)


app = Embedder.bind("sentence-transformers/all-MiniLM-L6-v2")
