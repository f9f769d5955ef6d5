"""A tokenizer with a token for each character, so that a test can read its labels."""

import string

import tokenizers
import transformers

TEMPLATE = (
    "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}[a]{% endif %}"
)


def by_characters(template=TEMPLATE):
    vocabulary = {
        token: n for n, token in enumerate(["<pad>", "<bos>", "<end>", *string.printable])
    }
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", 1)]
    )
    inner.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<bos>", eos_token="<end>", chat_template=template
    )
