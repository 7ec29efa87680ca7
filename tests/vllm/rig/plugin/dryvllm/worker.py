"""A worker with no model. This interface is internal to vLLM, and changes between releases."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1 import kv_cache_interface
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from .script import last_turn, rest_of_reply

# A step takes STEP, plus PER_TOKEN for each token it computes, plus PER_CONTEXT for each token it attends to.
STEP = float(os.environ.get("DRY_STEP_MS", "0")) / 1e3
PER_TOKEN = float(os.environ.get("DRY_TOKEN_US", "0")) / 1e6
PER_CONTEXT = float(os.environ.get("DRY_CONTEXT_NS", "0")) / 1e9
KV_TOKENS = int(os.environ.get("DRY_KV_TOKENS", "262144"))
NEEDS_INDEX = "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__  # 0.32 does.


@dataclass
class Sequence:
    known: int  # Tokens of prompt and output so far.
    computed: int
    reply: list[int]
    said: int
    dies: bool


class DryWorker(WorkerBase):
    def init_device(self):
        self.device = torch.device("cpu")
        self.sequences: dict[str, Sequence] = {}
        self.adapters: set[int] = set()

    def load_model(self, **_):
        self.tokenizer = cached_tokenizer_from_config(self.model_config)

    def get_supported_tasks(self):
        return ("embed",) if self.model_config.runner_type == "pooling" else ("generate",)

    def _spec(self):
        kind = getattr(kv_cache_interface, "FullAttentionSpec", kv_cache_interface.AttentionSpec)
        return kind(block_size=self.cache_config.block_size, num_kv_heads=1, head_size=8, dtype=torch.float16)

    def get_kv_cache_spec(self):  # Up to 0.34.
        return {"layers.0.attn": self._spec()}

    def get_kv_cache_layer_configs(self):
        return {"layers.0.attn": FullAttentionManager.layer_config(self._spec())}

    def get_supported_kv_cache_layouts(self):
        return ["LBHNC"]

    def determine_available_memory(self):
        spec = self._spec()
        return KV_TOKENS // spec.block_size * spec.page_size_bytes  # Never allocated.

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def _admit(self, new):
        context = self.tokenizer.decode(new.prompt_token_ids, skip_special_tokens=False)
        text = rest_of_reply(context, new.lora_request.lora_name if new.lora_request else "")
        reply = [*self.tokenizer.encode(text, add_special_tokens=False), self.tokenizer.eos_token_id]
        known = len(new.prefill_token_ids or new.prompt_token_ids)  # After a preemption, with the output.
        said = known - len(new.prompt_token_ids)
        return Sequence(known, new.num_computed_tokens, reply, said, "[[die]]" in last_turn(context))

    def execute_model(self, scheduler_output):
        began, step = time.monotonic(), scheduler_output
        for name in step.finished_req_ids:
            self.sequences.pop(name, None)
        for new in step.scheduled_new_reqs:
            self.sequences[new.req_id] = self._admit(new)
        cached = step.scheduled_cached_reqs
        for name, computed in zip(cached.req_ids, cached.num_computed_tokens, strict=True):
            self.sequences[name].computed = computed
        sampled, attended = [], 0
        for name, count in step.num_scheduled_tokens.items():
            seq = self.sequences[name]
            seq.computed += count
            attended += seq.computed
            if seq.computed < seq.known:  # A prefill with chunks to go.
                sampled.append([])
                continue
            if seq.dies and seq.said == 10:
                raise RuntimeError("the prompt asked the engine to die")
            sampled.append([seq.reply[seq.said % len(seq.reply)]])  # With ignore_eos, it repeats.
            seq.known += 1
            seq.said += 1
        if sampled:
            cost = STEP + PER_TOKEN * step.total_num_scheduled_tokens + PER_CONTEXT * attended
            time.sleep(max(0.0, began + cost - time.monotonic()))
        names = list(step.num_scheduled_tokens)
        index = {"req_id_to_index": {name: i for i, name in enumerate(names)}} if NEEDS_INDEX else {}
        if self.model_config.runner_type == "pooling":
            vectors = [self._embed(name) if done else None for name, done in zip(names, sampled, strict=True)]
            return ModelRunnerOutput(
                req_ids=names, sampled_token_ids=[[] for _ in names], pooler_output=vectors, **index
            )
        self.output = ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled, **index)
        return None if sampled else self.output

    def _embed(self, name):
        """Equal prompts get equal replies, and so equal vectors."""
        return torch.tensor(self.sequences[name].reply[:8], dtype=torch.float32)

    def sample_tokens(self, grammar_output):
        return self.output

    def add_lora(self, lora_request):
        if not Path(lora_request.lora_path, "adapter_config.json").exists():
            raise LoRAAdapterNotFoundError(lora_request.lora_name, lora_request.lora_path)
        self.adapters.add(lora_request.lora_int_id)
        return True

    def remove_lora(self, lora_id):
        self.adapters.discard(lora_id)
        return True

    def list_loras(self):
        return set(self.adapters)

    def _nothing(self, *_, **__):
        return None

    initialize_from_config = update_max_model_len = reset_encoder_cache = execute_dummy_batch = _nothing
    probe_forward = synchronize_device = take_draft_token_ids = sleep = wake_up = pin_lora = _nothing
    set_kv_cache_reclaimable = _nothing
