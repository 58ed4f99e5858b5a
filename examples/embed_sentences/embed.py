"""Embeds sentences with MiniLM, whose graph gets a custom pooling op as its last node.

It needs `pip install 'oarlock[onnx]' huggingface_hub tokenizers`, and downloads 91 MB once.
"""

from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

import oarlock as ol
from oarlock import runtime as rt

MODEL = "Xenova/all-MiniLM-L6-v2"
QUERY = "How do I make my code run faster?"
SENTENCES = [
    "The cat is asleep on the sofa.",
    "Profile the program, then optimise its hottest loop.",
    "Bake the bread for forty minutes, until the crust is dark.",
]


def graph_with_pooling() -> rt.Graph:
    """MiniLM gives a vector for each token. With our node it gives one for each sentence."""
    pooling = ol.load(Path(__file__).with_name("pooling.cc"))
    graph = rt.load(hf_hub_download(MODEL, "onnx/model.onnx"))
    inputs = {"tokens": "last_hidden_state", "mask": "attention_mask"}
    graph.nodes.append(rt.Node(pooling.mean_pool.name, inputs, outputs={"embedding": "embedding"}))
    graph.outputs = [rt.Spec("embedding")]
    return graph


def tokenize(sentences: list[str]) -> dict[str, NDArray[np.int64]]:
    """The model's inputs, padded to the longest sentence."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch(sentences)
    return {
        "input_ids": np.array([encoding.ids for encoding in encodings]),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings]),
        "token_type_ids": np.array([encoding.type_ids for encoding in encodings]),
    }


def main() -> None:
    predictor = rt.Predictor(graph_with_pooling())
    query, *embeddings = predictor.run(tokenize([QUERY, *SENTENCES]))["embedding"]
    print(QUERY)
    for similarity, sentence in sorted(zip(np.dot(embeddings, query), SENTENCES, strict=True))[
        ::-1
    ]:
        print(f"{similarity:6.2f}  {sentence}")


if __name__ == "__main__":
    main()
