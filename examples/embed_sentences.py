"""Embeds sentences with MiniLM, and prints the joules per sentence at two precisions.

pip install huggingface-hub "tokenizers>=1"
python examples/embed_sentences.py ["a sentence" ...]
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer

import joulewire as jw

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
REPEATS = 10
SENTENCES = [
    "How much energy does one request use?",
    "What is the power consumption of a single query?",
    "A heron stood in the shallows all morning.",
    "Trains to the coast leave every half hour.",
]


def tokenise(sentences):
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.padding = Padding()
    rows = tokenizer.compile().encode_batch(sentences)
    return {
        "input_ids": np.array([row.ids for row in rows], np.int64),
        "attention_mask": np.array([row.attention_mask for row in rows], np.int64),
        "token_type_ids": np.array([row.type_ids for row in rows], np.int64),
    }


def pooled(states, mask):
    """One unit vector for each sentence, along the mean of its tokens."""
    sums = (states * mask[..., None]).sum(1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main(sentences):
    model = jw.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    inputs = tokenise(sentences)
    embeddings = {}
    with jw.local() as client:
        for precision in ("float32", "bfloat16"):
            client.run(model, inputs, precision=precision)  # sends the weights, and compiles
            results = [client.run(model, inputs, precision=precision) for _ in range(REPEATS)]
            states = results[0].value["last_hidden_state"]
            embeddings[precision] = pooled(states, inputs["attention_mask"])
            energies = [result.report.energy for result in results]
            if any(energy.joules is None for energy in energies):
                print(f"{precision:>8}: this device has no meter and no power model")
                continue
            joules = sum(energy.joules for energy in energies) / (REPEATS * len(sentences))
            print(f"{precision:>8}: {joules:.3g} J per sentence ({energies[0].method})")
    exact = embeddings["float32"]
    print(f"bfloat16 moves an embedding by at most {abs(embeddings['bfloat16'] - exact).max():.1e}")
    print("similarity to the first sentence:")
    for sentence, similarity in zip(sentences, exact @ exact[0], strict=True):
        print(f"  {similarity:5.2f}  {sentence}")


if __name__ == "__main__":
    main(sys.argv[1:] or SENTENCES)
