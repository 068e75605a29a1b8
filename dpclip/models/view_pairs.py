"""From pairs of views to their embeddings, by one encoder. The second view stands where a caption would."""

from collections.abc import Sequence

import torch

from dpclip.data.units import Pair
from dpclip.gradients.tape import Tape
from dpclip.models.image_towers import embed_images
from dpclip.models.pairs import PairEncoder
from dpclip.models.pixels import Pairs


class ViewPairEncoder(PairEncoder):
    """The "text" side is a pair's last view, and the "image" side is the others."""

    _latest: tuple[Pairs, torch.Tensor] = ((), torch.zeros(0))

    def embed(self, pairs: Sequence[Pair], tape: Tape) -> tuple[torch.Tensor, torch.Tensor]:
        """Both sides in one pass."""
        embeddings = self._embed(self._pixels(pairs), tape).unflatten(0, (len(pairs), -1))
        return embeddings[:, :-1], embeddings[:, -1]

    def tower(self, side: str, pairs: Sequence[Pair], tape: Tape) -> torch.Tensor:
        if self._latest[0] != tuple(pairs):  # one decoding serves both sides
            self._latest = tuple(pairs), self._pixels(pairs)
        return self._embed(_sides(self._latest[1], len(pairs))[side], tape)

    def towers_plainly(self, pairs: Sequence[Pair]) -> dict[str, torch.Tensor]:
        pixels = torch.cat([self.feed.decoder.inputs(pair)["pixel_values"] for pair in pairs])
        with self._autocast():
            embeddings = self.tuning.encoder.embed_images({"pixel_values": pixels})
        return _sides(embeddings.float(), len(pairs))

    def _pixels(self, pairs: Sequence[Pair]) -> torch.Tensor:
        return self.feed.take(tuple(pairs))["pixel_values"]

    def _embed(self, pixels: torch.Tensor, tape: Tape) -> torch.Tensor:
        with self._autocast():
            embeddings = embed_images(self.tuning.encoder, pixels, tape)
            if self.tuning.projector is not None:
                embeddings = tape.linear(embeddings, self.tuning.projector)
            return embeddings.float()


def _sides(by_view: torch.Tensor, pairs: int) -> dict[str, torch.Tensor]:
    by_pair = by_view.unflatten(0, (pairs, -1))
    return {"image": by_pair[:, :-1].flatten(0, 1), "text": by_pair[:, -1]}
