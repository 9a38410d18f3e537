"""Stands in for TensorRT-LLM's engine: its ranks take simulated GPUs, and it logs as 1.3 does.

STAND_IN_CACHE_TOKENS is how many tokens fit in the cache. With STAND_IN_FAULT=no-draft-folder, the
download of a draft model gives no folder, as it did in 1.3.0rc4 with two ranks.
"""

import asyncio
import dataclasses
import os
import signal
import subprocess
import sys
import types
import warnings
from pathlib import Path

import chip
import yaml

FAULT = os.environ.get("STAND_IN_FAULT")
MODEL_LENGTH = 8192
TRIAL_CACHE_TOKENS = 512
SAMPLING = """max_tokens temperature top_p top_k min_p seed stop stop_token_ids ignore_eos
min_tokens n best_of logprobs prompt_logprobs repetition_penalty presence_penalty frequency_penalty
end_id pad_id detokenize return_perf_metrics guided_decoding logits_processor
include_stop_str_in_output"""
DEFAULTS = {
    "max_batch_size": 2048,
    "max_num_tokens": 8192,
    "max_seq_len": None,
    "max_beam_width": 1,
}


class AnyClass(type):
    """Has every constant, as an enum would, and every class, as a module would."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return name if name.isupper() else Anything


class Anything(metaclass=AnyClass):
    """Keeps its arguments, and has None for every other attribute."""

    def __init__(self, *arguments, **keywords):
        vars(self).update(keywords)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

    def model_dump(self, **options):
        return dict(vars(self))


def log(level, message):
    chosen = os.environ.get("TLLM_LOG_LEVEL", "error").lower()
    if level in {"info": "IW", "warning": "W"}.get(chosen, ""):
        print(f"[01/02/2027-12:00:00] [TRT-LLM] [RANK 0] [{level}] {message}", flush=True)


def start_rank(number):
    """Like MPI's, it is in a session of its own, and outlives its parent."""
    command = [sys.executable, __file__, str(number)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)


def run_rank(number):
    warnings.warn("transformers 4.56.2 is incompatible with nvidia-modelopt", stacklevel=1)
    chip.claim([chip.visible_gpus()[number]])
    print(f"rank {number} has its GPU", file=sys.stderr)
    # Only the first rank of a node downloads a model.
    print("/models/draft" if number == 0 else "", flush=True)
    signal.pause()


class LLM:
    tokenizer = None

    def __init__(self, **arguments):
        self.args = Anything(**arguments)
        self._ranks = [start_rank(number) for number in range(self.args.tensor_parallel_size)]
        folders = [rank.stdout.readline().strip() or None for rank in self._ranks]
        draft = self.args.speculative_config or {}
        if draft:
            self._download_hf_model_if_needed(draft["speculative_model"], folders)
        length = self.args.max_seq_len or MODEL_LENGTH
        if not self.args.max_seq_len:
            log("I", f"max_seq_len is not specified, using inferred value {length}")
        room = length + 1 + 2 * draft.get("max_draft_len", 0)
        for tokens in (TRIAL_CACHE_TOKENS, int(os.environ.get("STAND_IN_CACHE_TOKENS", room))):
            self._make_executor(room, tokens)

    def _download_hf_model_if_needed(self, model, folders):
        if os.path.isdir(model):
            return Path(model)
        return Path(folders[-1] if FAULT == "no-draft-folder" else folders[0])

    def _make_executor(self, room, tokens):
        if tokens < room:
            log("W", f"Adjusted max_seq_len to {tokens}")
        batch = self.args.max_batch_size
        log(
            "I",
            f"max_seq_len={min(room, tokens)}, max_num_requests={batch}, "
            f"max_num_tokens={self.args.max_num_tokens}, max_batch_size={batch}",
        )

    def generate_async(self, *arguments, sampling_params, **keywords):
        return Result(sampling_params.max_tokens or 4)

    def shutdown(self):
        for rank in self._ranks:
            rank.terminate()


class Result:
    request_id = 1

    def __init__(self, tokens):
        self._tokens = tokens

    def abort(self):
        pass

    async def __aiter__(self):
        for count in range(1, self._tokens + 1):
            await asyncio.sleep(0.001)
            reason = "length" if count == self._tokens else None
            output = Anything(index=0, token_ids=[2000] * count, finish_reason=reason)
            yield Anything(finished=bool(reason), cached_tokens=0, outputs=[output])


def with_the_file(arguments, path):
    return arguments | yaml.safe_load(Path(path).read_text())


NAMES = {
    "LLM": LLM,
    "BuildConfig": types.SimpleNamespace(
        model_fields={name: Anything(default=value) for name, value in DEFAULTS.items()}
    ),
    "SamplingParams": dataclasses.make_dataclass(
        "SamplingParams",
        [(name, object, None) for name in SAMPLING.split()],
        namespace={"_setup": lambda self, *arguments, **keywords: self},
    ),
    "update_llm_args_with_extra_options": with_the_file,
    "tokenizer_factory": lambda path, **options: Anything(tokenizer=Anything(), eos_token_id=2),
    "device_count": lambda: len(chip.visible_gpus()),
    "DEFAULT_REQUEST_PRIORITY": 0.5,
    "TOKENIZER_ALIASES": {},
}

if __name__ == "__main__":
    run_rank(int(sys.argv[1]))
