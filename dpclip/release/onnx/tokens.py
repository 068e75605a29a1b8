"""A `tokenizer.json` that gives training's tokens by itself, with no help from transformers or dpclip."""

import string

from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import Unigram
from transformers import SiglipTokenizer

from dpclip.models.encoder import Encoder
from dpclip.utils.errors import UserError

FILE_NAME = "tokenizer.json"
_FINAL_SIGMA = r"(?<=[\p{Lu}\p{Ll}])Σ(?![\p{Lu}\p{Ll}])"  # Python's `lower` makes it ς, and `Lowercase` does not
_PUNCTUATION = "[" + "".join(f"\\x{ord(mark):02x}" for mark in string.punctuation) + "]"


def standalone(encoder: Encoder) -> Tokenizer:
    """Return the model's tokenizer, set to lower-case as training did, to cut at the window and to pad a batch."""
    own = encoder.processor.tokenizer
    if hasattr(own, "backend_tokenizer"):
        tokenizer = Tokenizer.from_str(own.backend_tokenizer.to_str())
    elif isinstance(own, SiglipTokenizer):
        tokenizer = _from_sentencepiece(own)
    else:
        raise UserError(f"{type(own).__name__} has no {FILE_NAME}, which ONNX needs. Serve it with transformers.")
    if encoder.family.lower_case:
        lower = [normalizers.Replace(Regex(_FINAL_SIGMA), "ς"), normalizers.Lowercase()]
        tokenizer.normalizer = normalizers.Sequence(lower + ([tokenizer.normalizer] if tokenizer.normalizer else []))
    tokenizer.enable_truncation(own.model_max_length, direction=own.truncation_side)
    tokenizer.enable_padding(pad_id=own.pad_token_id, pad_token=own.pad_token)
    return tokenizer


def _from_sentencepiece(own: SiglipTokenizer) -> Tokenizer:
    """transformers has no converter for it, and the file beside Google's weights keeps <, > and /, which it drops."""
    model = ModelProto.FromString(own.sp_model.serialized_model_proto())
    pieces = [(piece.piece, piece.score) for piece in model.pieces]
    tokenizer = Tokenizer(Unigram(pieces, model.trainer_spec.unk_id, model.trainer_spec.byte_fallback))
    tokenizer.add_tokens([token for _, token in sorted(own.added_tokens_decoder.items())])
    table = model.normalizer_spec.precompiled_charsmap
    tokenizer.normalizer = normalizers.Sequence(
        [
            normalizers.Replace(Regex(_PUNCTUATION), ""),
            *([normalizers.Precompiled(table)] if table else []),
            normalizers.Replace(Regex(r"\s+"), " "),
            normalizers.Strip(),
        ]
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    end = own.eos_token
    tokenizer.post_processor = processors.TemplateProcessing(["$A", end], special_tokens=[(end, own.eos_token_id)])
    return tokenizer
