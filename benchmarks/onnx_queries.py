"""ONNX Runtime against torch on one release, from raw photos and texts: their cosine, and the time of one query.

ONNX Runtime runs the card's own code in --python, which should have no torch. The two take turns, on one thread each.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch

from dpclip.data.images import load
from dpclip.models.loading import load_encoder
from dpclip.utils.tables import table

_SERVER = """
import contextlib, functools, importlib.util, json, sys, time
import onnxruntime

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
onnxruntime.InferenceSession = functools.partial(onnxruntime.InferenceSession, sess_options=options)
with contextlib.redirect_stdout(None):
    exec(json.loads(sys.stdin.readline()))
print(json.dumps(importlib.util.find_spec("torch") is not None), flush=True)
for side, query in map(json.loads, sys.stdin):
    start = time.process_time()
    [vector] = embed_texts([query]) if side == "text" else embed_images([Image.open(query)])
    print(json.dumps([time.process_time() - start, vector.tolist()]), flush=True)
"""


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path, help="the --output of `dpclip export --format onnx`")
    parser.add_argument("--photos", type=Path, nargs="+", required=True, help="image files")
    parser.add_argument("--texts", type=Path, required=True, help="a file with one query a line")
    parser.add_argument("--python", default=sys.executable, help="one with onnxruntime, tokenizers, numpy and pillow")
    options = parser.parse_args()
    torch.set_num_threads(1)
    encoder = load_encoder(options.release)
    code = (options.release / "README.md").read_text("utf-8").rpartition("```python")[2].partition("```")[0]
    queries = {
        "text": options.texts.read_text("utf-8").splitlines(),
        "image": [str(photo.absolute()) for photo in options.photos],
    }
    command, pipe, rows = [options.python, "-I", "-c", _SERVER], subprocess.PIPE, []
    with subprocess.Popen(command, cwd=options.release, stdin=pipe, stdout=pipe, text=True) as server:

        def ask(question: object) -> str:
            assert server.stdout is not None
            print(json.dumps(question), file=server.stdin, flush=True)
            return server.stdout.readline()

        print(f"ONNX Runtime's environment has {'torch' if json.loads(ask(code)) else 'no torch'}.\n")
        for side, own in queries.items():
            cosines, seconds = [], []
            for query in own:
                start = time.process_time()
                inputs = encoder.text_inputs([query]) if side == "text" else encoder.image_inputs([load(query)])
                expected = encoder.embed(side, inputs)[0].double()
                torch_seconds = time.process_time() - start
                onnx_seconds, found = json.loads(ask([side, query]))
                cosines.append(float(torch.cosine_similarity(expected, torch.tensor(found), 0)))
                seconds.append((onnx_seconds, torch_seconds))
            onnx_ms, torch_ms = 1000 * np.median(seconds, 0)
            times = f"{onnx_ms:.1f}", f"{torch_ms:.1f}", f"{torch_ms / onnx_ms:.2f}"
            rows.append([side, str(len(own)), f"{min(cosines):.8f}", *times])
    print(table(["query", "count", "least cosine", "ONNX, median CPU ms", "torch", "speed-up"], rows))


if __name__ == "__main__":
    main()
