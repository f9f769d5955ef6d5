"""One run of `gradsmith finetune`, from the model's folder to a sample of the tuned model."""

import gc
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.pytorch_utils import Conv1D

import gradsmith as gs
from gradsmith.cli.finetune.recipe import CHECKPOINT, Recipe
from gradsmith.cli.finetune.records import Record
from gradsmith.cli.finetune.tokens import IGNORED, LengthBatches, Tokenized, tokenized
from gradsmith.cli.output import plain_warnings
from gradsmith.errors import InvalidValueError, UnsupportedError
from gradsmith.files import make_folder, writable
from gradsmith.training.engine.initial import generator
from gradsmith.training.pretrained.folders import first_line, folder_of
from gradsmith.training.pretrained.loading import class_for, read_config, without_progress_bars

_WARMUP_SHARE = 0.05  # of the steps
_CLIP_NORM = 1.0
_TRACED_SHAPE = (2, 8)  # the same for all data, so that the import is found in the cache
_PROMPT_TOKENS = 16  # of a plain text, for the sample to go on from


class Run:
    def __init__(self, model: str, recipe: Recipe, output: Path, quiet: bool) -> None:
        recipe.check()
        self._name, self._recipe, self._output, self._quiet = model, recipe, output, quiet
        self._folder = folder_of(model)
        self._config = read_config(self._folder, {})
        kind = class_for(self._config, transformers.AutoModelForCausalLM)
        trained_as = self._config.architectures or [kind.__name__]
        if self._config.is_encoder_decoder or any("MaskedLM" in name for name in trained_as):
            raise UnsupportedError(
                f"{model} is a {trained_as[0]}, not a causal language model",
                hint="tune it in Python, with gs.from_pretrained",
            )
        with torch.device("meta"):
            self._skeleton = kind(self._config)
        self._tokenizer = _tokenizer_of(model)

    def _say(self, message: str, always: bool = False) -> None:
        if always or not self._quiet:
            print(f"gradsmith: {message}", file=sys.stderr, flush=True)

    def train(
        self,
        records: Sequence[Record],
        held_records: Sequence[Record] | None,
        resume: bool,
        megabytes: int | None,
        save_every: int,
    ) -> dict[str, Any]:
        recipe, checkpoint = self._recipe, self._output / CHECKPOINT
        training, held = self._split(records, held_records)
        self._first = (held or training)[0]
        batches = LengthBatches(training, recipe.batch_size, recipe.seed)
        validation = LengthBatches(held, recipe.batch_size) if held else None
        epoch_steps = -(-len(batches) // recipe.accumulate)
        tokens = sum(len(each.ids) for each in training)
        self._say(f"{len(training):,} examples of {tokens:,} tokens, and {len(held):,} held out")
        make_folder(self._output)
        writable(checkpoint)

        trainer = self._trainer(recipe.epochs * epoch_steps, megabytes)
        batches.epoch = lambda: trainer.steps // epoch_steps
        result: dict[str, Any] = {"adapter": str(self._output)}
        if resume:
            trainer.load(checkpoint, keep_schedule=True)
        elif validation is not None:
            result["base_val_loss"] = trainer.evaluate(validation)["loss"]
            self._say(f"the held-out loss starts at {result['base_val_loss']:.4g}")
        if not resume:
            checkpoint.unlink(missing_ok=True)  # under --force; it does not go with these options
        recipe.save(self._output)
        with plain_warnings():
            history = trainer.fit(
                batches,
                epochs=recipe.epochs,
                validation=validation,
                checkpoint=checkpoint,
                checkpoint_every=save_every,
                progress=not self._quiet,
            )
        trainer.save_pretrained(self._output)
        last = {name: values[-1] for name, values in history.items()}
        return result | {"epochs": history.epochs, "steps": trainer.steps, **last}

    def _split(
        self, records: Sequence[Record], held_records: Sequence[Record] | None
    ) -> tuple[list[Tokenized], list[Tokenized]]:
        examples, share = self._examples(records), self._recipe.holdout
        if held_records is not None or not share:
            return examples, self._examples(held_records) if held_records else []
        count = max(round(share * len(examples)), 1)
        if count >= len(examples):
            raise InvalidValueError(
                "there are too few examples to hold some out", hint="pass --holdout 0"
            )
        held = set(generator(self._recipe.seed, 2).permutation(len(examples))[:count].tolist())
        training = [each for place, each in enumerate(examples) if place not in held]
        return training, [examples[place] for place in sorted(held)]

    def _examples(self, records: Sequence[Record]) -> list[Tokenized]:
        positions = getattr(self._config.get_text_config(), "max_position_embeddings", None)
        length = min(self._recipe.max_length, positions or sys.maxsize)
        whole = [each for x in records for each in tokenized(x, self._tokenizer, length)]
        words = len(self._skeleton.get_input_embeddings().weight)
        for each in whole:
            if not each.has_answer or each.ids.max() >= words:
                fault = "no token of an answer" if not each.has_answer else "an unknown token"
                raise InvalidValueError(f"the model finds {fault} in it", where=each.where)
        kept = [cut for each in whole if (cut := each.part(0, length)).has_answer]
        if not kept:
            raise InvalidValueError(
                f"no example has an answer within its first {length} tokens",
                hint="raise --max-length",
            )
        if long := [each.where for each in whole if len(each.ids) > length]:
            self._say(
                f"{len(long):,} examples, the first at {long[0]}, are cut to {length} tokens; "
                f"{len(whole) - len(kept):,} of them lose all of the answer, and are left out",
                always=True,
            )
        return kept

    def _trainer(self, steps: int, megabytes: int | None) -> gs.Trainer:
        recipe, ids = self._recipe, np.ones(_TRACED_SHAPE, np.int64)
        backbone = gs.from_pretrained(
            self._name,
            {"input_ids": ids, "labels": ids},
            quantize=None if recipe.quantize == "none" else recipe.quantize,
            model_class=type(self._skeleton),
        )
        alpha = recipe.alpha or 2 * recipe.rank
        lora = gs.transform.LoRA(recipe.layers or self._layers(), recipe.rank, alpha, recipe.seed)
        rising = int(_WARMUP_SHARE * steps)
        rates = gs.schedule.cosine(recipe.lr, steps - rising)
        rates = gs.schedule.warmup(rates, rising) if rising else rates
        trainer = gs.Trainer.create(
            lora(backbone),
            None,
            gs.optimizer.AdamW(rates, weight_decay=0),
            clip_norm=_CLIP_NORM,
            accumulate=recipe.accumulate,
            memory_limit=megabytes and megabytes << 20,
            seed=recipe.seed,
        )
        with tempfile.TemporaryDirectory() as folder:
            trainer.save_pretrained(folder)  # so that what PEFT cannot take is refused now
        return trainer

    def _layers(self) -> list[str]:
        """The linear layers but the head, which an adapter would keep from fusing with the loss."""
        head = self._skeleton.get_output_embeddings()
        layers = self._skeleton.named_modules()
        return [n for n, x in layers if isinstance(x, torch.nn.Linear | Conv1D) and x is not head]

    def sample(self, count: int) -> dict[str, str]:
        """What the saved adapter, on the unquantized base, answers to one of the prompts."""
        try:
            import peft
        except ImportError:
            self._say('a sample needs peft: pip install "gradsmith[transformers]"', always=True)
            return {}
        gc.collect()  # the trainer's memory
        _, ids, labels = self._first
        start = int(np.argmax(labels != IGNORED))
        prompt = torch.from_numpy(ids[: start if start > 1 else min(_PROMPT_TOKENS, len(ids) // 2)])
        positions = getattr(self._config.get_text_config(), "max_position_embeddings", sys.maxsize)
        with without_progress_bars():  # in the files' dtype, so that they are only mapped
            base = type(self._skeleton).from_pretrained(self._folder)
        tokens = peft.PeftModel.from_pretrained(base, str(self._output)).generate(
            input_ids=prompt[None],
            attention_mask=torch.ones_like(prompt[None]),
            max_new_tokens=min(count, positions - len(prompt)),
            do_sample=False,
            pad_token_id=self._tokenizer.eos_token_id,
        )[0]
        answer = self._tokenizer.decode(tokens[len(prompt) :], skip_special_tokens=True)
        return {"prompt": self._tokenizer.decode(prompt), "sample": answer}


def _tokenizer_of(model: str) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    except Exception as error:
        raise InvalidValueError(
            f"transformers finds no tokenizer for {model}: {first_line(error)}"
        ) from error
    if not tokenizer.is_fast:
        raise UnsupportedError(f"the tokenizer of {model} does not tell where its tokens are")
    return tokenizer
