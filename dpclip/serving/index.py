"""Searching an index, with a model that fits it."""

import os
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from dpclip.config.model import LoadingSettings, pinned_loading
from dpclip.config.serving import SearchConfig
from dpclip.serving.index_file import About, IndexFile
from dpclip.serving.model import ImageSource, Model
from dpclip.serving.nearest import nearest
from dpclip.utils.errors import UserError
from dpclip.utils.hub import is_commit, is_hub_id

Results = list[dict[str, Any]]
SCORE = "score"
_QUERIES_AT_ONCE = 1024


class Index:
    """An exact search of a file that `dpclip embed` wrote. Each search reads the file anew, and so sees `--append`.

    Args:
        path: The file.
        model: A `Model`, folder or Hub id with the tower that made the index. By default, the index's own model.
        **settings: For loading that, as in `Model`.

    Example:
        for result in Index("index.parquet").search("a red shoe", top_k=3):
            print(result["score"], result["image"])
    """

    def __init__(
        self, path: str | os.PathLike[str], model: Model | str | os.PathLike[str] | None = None, **settings: Any
    ) -> None:
        self.path = Path(path).expanduser().absolute()
        with closing(IndexFile(self.path)) as file:
            self.model = model if isinstance(model, Model) else model_for(file.about, model, **settings)
            require_same_tower(self.model, file)

    def search(self, text: str | None = None, *, image: ImageSource | None = None, top_k: int = 5) -> Results:
        """Return the `top_k` rows nearest to a text or an image, the best first: their columns and cosine `score`."""
        if (text is None) == (image is None):
            raise UserError("Give one query: a text or an image.")
        if image is not None:
            return self.search_vectors(self.model.embed_images([image]), top_k=top_k)[0]
        return self.search_texts([text], top_k=top_k)[0]  # type: ignore[list-item]

    def search_texts(self, texts: Iterable[str], *, top_k: int = 5) -> list[Results]:
        """Return the results of each text, far sooner than one by one. A query is cut at the model's window."""
        if isinstance(texts, str):
            raise UserError("This takes a list of texts. Give one text to `search`.")
        return self.search_vectors(self.model.embed_texts(texts, "cut"), top_k=top_k)

    def search_vectors(self, vectors: ArrayLike, *, top_k: int = 5) -> list[Results]:
        """Return the results of each row of `vectors`. A `score` is the inner product."""
        top_k, queries = SearchConfig(text="any", top_k=top_k).top_k, np.asarray(vectors, np.float32)
        results: list[Results] = []
        with closing(IndexFile(self.path)) as file, file.explaining_damage():
            require_same_tower(self.model, file)
            if queries.ndim != 2 or queries.shape[1] != file.width or not np.isfinite(queries).all():
                raise UserError(f"Queries must be rows of {file.width} finite numbers. Embed them with a sound model.")
            if not len(file):
                return [[] for _ in queries]
            for start in range(0, len(queries), _QUERIES_AT_ONCE):
                some = queries[start : start + _QUERIES_AT_ONCE]
                scores, places = nearest(file.products(some), len(some), min(top_k, len(file)))
                if not np.isfinite(scores).all():
                    raise UserError(f"{self.path} has embeddings that are not finite. Embed the data again.")
                rows = file.rows_at(places)
                for own in map(zip, places.tolist(), scores.tolist()):
                    results.append([rows[place] | {SCORE: score} for place, score in own])
        return results


def model_for(
    about: About, name: str | os.PathLike[str] | None, device: str | torch.device | None = None, **settings: Any
) -> Model:
    """Load the model `name`, or else the index's own, as it was loaded for that index."""
    if name is None and Path(about.model).is_absolute() and not Path(about.model).exists():
        raise UserError(f"The index's model is no longer at {about.model}. Name it with --model.")
    name = os.fspath(name or about.model)
    how = LoadingSettings(revision=settings.get("revision"), allow_bin=settings.get("allow_bin", False))
    if not is_commit(how.revision or ""):  # a later commit may have the same tower
        how = pinned_loading(how, name, {"model": about.model, "revision": about.revision})
    return Model(name, device, **settings | vars(how) | {"image_size": settings.get("image_size") or about.image_size})


def about_of(model: Model, side: Any, **columns: Any) -> About:
    """Return what lets a search find this model again, and know it."""
    encoder, settings = model.encoder, model.settings
    name = encoder.name if is_hub_id(encoder.name) or not encoder.name else str(Path(encoder.name).absolute())
    how: dict[str, Any] = {"revision": encoder.commit, "preprocessing": model.preprocessing[side]}
    how |= {"long_text": settings.long_text} | columns
    return About(name or str(settings.model), settings.image_size, side, model.fingerprints, **how)


def require_same_tower(model: Model, file: IndexFile) -> None:
    """Refuse a model that would embed the index's rows otherwise. Its other tower is free to differ."""
    about = file.about
    is_alike = about.preprocessing in (None, model.preprocessing.get(about.side))
    if not is_alike or model.fingerprints.get(about.side, "") != about.fingerprint.get(about.side):
        raise UserError(
            f"{model.settings.model} is not the model that wrote {file.path}: it has another {about.side} tower"
            f"{'' if is_alike else ' or preprocessing'}. Name that one with --model, or embed again into a new file."
        )
