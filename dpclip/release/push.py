"""Publishing a verified release to the Hub, in one commit."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from time import sleep
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, get_token
from huggingface_hub.errors import HFValidationError, OfflineModeIsEnabled, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from dpclip.config.privacy import require_known
from dpclip.release import record, succession
from dpclip.release.sources import Release, may_be_loaded, on_hub
from dpclip.release.verify import Verified, verify
from dpclip.utils.errors import UserError, explaining, listing
from dpclip.utils.hub import status_of
from dpclip.utils.refusals import Refusal, refuse
from dpclip.utils.tables import table

logger = logging.getLogger(__name__)
_RETRY_SECONDS = (1, 5)  # the client retries uploads by itself, but not the commit or the calls before it
_CREATING = {"repo.write", "repo.content.write", "repo.contribute.write"}  # of a fine-grained token
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write to {repo}."


@dataclass(frozen=True)
class Pushed:
    repo: str
    private: bool
    files: dict[str, int]  # sizes in bytes
    commit_url: str | None  # None after a dry run

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "dry_run": self.commit_url is None}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Pushed":
        return cls(**{name: value for name, value in values.items() if name != "dry_run"})

    def __str__(self) -> str:
        visibility = "private" if self.private else "PUBLIC"
        if self.commit_url is not None:
            return f"Pushed {len(self.files)} files to {self.repo}, which is {visibility}: {self.commit_url}"
        sizes = table(["file", "bytes"], [[name, f"{size:,}"] for name, size in self.files.items()])
        return f"{sizes}\n\nThese would go to {self.repo} ({visibility}). The Hub was not contacted."


def push(
    folder: str | Path, repo: str, public: bool = False, dry_run: bool = False, accept: Sequence[str] = ()
) -> Pushed:
    """Upload `privacy.json` and the files that it lists, and nothing else. It can always be repeated.

    It replaces no other model, unless `accept` has "other-release".
    """
    require_known(tuple(accept))
    _require_repo_id(repo)
    verified = verify(Path(folder))
    if verified.unlisted:
        logger.warning("Not part of the release, and not uploaded: %s.", listing(verified.unlisted))
    for gap in verified.not_covered:
        logger.warning("dpclip 0.1 did some or all of the training. %s", gap)
    paths = {name: verified.release.path_of(name) for name in [*verified.record["files"], record.FILE_NAME]}
    sizes = {name: path.stat().st_size for name, path in paths.items()}
    if dry_run:
        return Pushed(repo, not public, sizes, None)
    _require_token(repo)
    waits = iter(_RETRY_SECONDS)
    flags = " --public" * public + " --accept other-release" * ("other-release" in accept)
    while True:
        try:
            full_name, private, commit_url = _commit(verified, paths, repo, public, accept)
            return Pushed(full_name, private, sizes, commit_url)
        except UserError:
            raise
        except Exception as error:  # the HTTP client's errors share no base class
            if not _may_pass(error) or (wait := next(waits, None)) is None:
                raise UserError(
                    f"The push to {repo} failed ({_gist(error)}). {_remedy(error, repo)} Nothing is lost: repeat it "
                    f"with `dpclip push {folder} --repo {repo}{flags}`."
                ) from error
            logger.warning("The push failed (%s). Trying again in %d s.", _gist(error), wait)
            sleep(wait)


def check_destination(
    repo: str,
    *,
    public: bool,
    accept: Sequence[str] = (),
    ancestors: Sequence[record.Record] = (),
    is_resumed: bool = False,
) -> None:
    """Before training, refuse what would make the push fail after it. It writes nothing to the Hub.

    Args:
        repo, public, accept: As for `push`.
        ancestors: The runs of the base model, whose release the new one may replace.
        is_resumed: Whether the run has begun, so that a release there may be its own. The push then decides.
    """
    _require_repo_id(repo)
    _require_token(repo)
    api = HfApi()
    try:
        account = api.whoami()
        token = account.get("auth", {}).get("accessToken", {})
        if token.get("role") == "read":
            raise UserError(f"The Hub token may only read. {_LOG_IN.format(repo=repo)}")
        repo = repo if "/" in repo else f"{account['name']}/{repo}"
        exists = (info := _existing(api, repo, public)) is not None
        if not (_may_write(api, repo) if exists else _may_create(token, repo)):
            raise UserError(
                f"The Hub token may not write to {repo}. In the Hub's token settings, give it write access to the "
                f"repositories of {repo.partition('/')[0]}{' or to that one' * exists}. {_LOG_IN.format(repo=repo)}"
            )
        if info and not is_resumed:
            _earlier_release(on_hub(api, repo, info), partial(succession.includes, ancestors), accept)
    except UserError:
        raise
    except Exception as error:
        if status_of(error) in (401, 403):
            raise UserError(f"The Hub refuses the token ({_gist(error)}). {_LOG_IN.format(repo=repo)}") from error
        logger.warning("Cannot check %s now (%s). The push is tried after training.", repo, _gist(error))


def _may_write(api: HfApi, repo: str) -> bool:
    try:
        api.auth_check(repo, write=True)
    except Exception as error:
        if status_of(error) in (401, 403):
            return False
        raise
    return True


def _may_create(token: dict[str, Any], repo: str) -> bool:
    """The Hub has no call that asks this, so it goes by a fine-grained token's scopes. Doubt lets the run go on."""
    if token.get("role") != "fineGrained":
        return True
    rights, owner = token["fineGrained"], repo.partition("/")[0]
    covering = {"user": owner, "org": owner, "model": repo, "dataset": "", "space": ""}
    for entity in (scope["entity"] for scope in rights["scoped"] if _CREATING.intersection(scope["permissions"])):
        name = covering.get(entity["type"])
        if name is None or entity.get("name", name).lower() == name.lower():
            return True
    return bool(_CREATING.intersection(rights.get("global", ())))


def _require_repo_id(repo: str) -> None:
    with explaining(HFValidationError, f"{repo!r} is no Hub id", "Give one such as my-org/my-model."):
        validate_repo_id(repo)


def _require_token(repo: str) -> None:
    if not get_token():
        raise UserError(f"There is no Hub token. {_LOG_IN.format(repo=repo)}")


def _existing(api: HfApi, repo: str, public: bool) -> ModelInfo | None:
    try:
        info = api.model_info(repo)
    except RepositoryNotFoundError:
        return None
    if not info.private and not public:
        raise UserError(f"{repo} exists and is public. Add --public to publish there, or name another repository.")
    return info


def _commit(
    verified: Verified, paths: dict[str, Path], repo: str, public: bool, accept: Sequence[str]
) -> tuple[str, bool, str]:
    api = HfApi()
    repo = api.create_repo(repo, private=not public, exist_ok=True).repo_id
    # Asked after creating, which leaves an existing repository's visibility as it is.
    if (info := _existing(api, repo, public)) is None:
        raise ConnectionError("the Hub does not show the new repository yet")
    stale = _stale_files(on_hub(api, repo, info), verified.record, accept)
    commit = api.create_commit(
        repo,
        [*(CommitOperationAdd(name, path) for name, path in paths.items()), *map(CommitOperationDelete, stale)],
        commit_message=f"Release at ε = {verified.record['epsilon']}, δ = {verified.record['delta']}",
        parent_commit=info.sha,
    )
    if public and info.private:
        logger.warning("%s stays private: opening it would publish its whole history. Do that in its settings.", repo)
    return repo, bool(info.private), commit.commit_url


def _earlier_release(
    remote: Release, is_continued: Callable[[record.Record], bool], accept: Sequence[str]
) -> record.Record | None:
    """The repository's `privacy.json`, if it has one. Refuses to replace a model that the new one does not continue."""
    earlier, reason = None, None
    if record.FILE_NAME in remote.files:
        earlier = record.read(remote.path_of(record.FILE_NAME), f"{remote.name}/{record.FILE_NAME}")
        if not is_continued(earlier):
            reason = (
                "a release that this one does not continue. That would stay in its history, and on the same units "
                "its ε would add to the one on the new card"
            )
    elif loaded := sorted(filter(may_be_loaded, remote.files)):
        reason = f"a model that is no dpclip release ({listing(loaded[:5])}), which this one would replace"
    if reason:
        refuse([Refusal("other-release", f"{remote.name} holds {reason}. Name another repository.")], accept)
    return earlier


def _stale_files(remote: Release, new: record.Record, accept: Sequence[str]) -> list[str]:
    """Those of the repository's earlier release that this one lacks. No other file is ever deleted."""
    earlier = _earlier_release(remote, partial(succession.succeeds, new), accept)
    earlier_files = set(earlier["files"] if earlier else ())
    others = {*remote.files} - {*new["files"], record.FILE_NAME}
    if foreign := sorted(filter(may_be_loaded, others - earlier_files)):
        raise UserError(
            f"{remote.name} holds {listing(foreign)}, which could be loaded as a part of this model. Delete that "
            "there, or name another repository."
        )
    return sorted(others & earlier_files)


def _may_pass(error: Exception) -> bool:
    if (status := status_of(error)) is not None:
        return status in (412, 429) or status >= 500  # 412: the repository has moved on from `parent_commit`
    return not isinstance(error, OfflineModeIsEnabled)


def _gist(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__


def _remedy(error: Exception, repo: str) -> str:
    status = status_of(error)
    if status in (401, 403):
        return _LOG_IN.format(repo=repo)
    if status == 400:
        return "If the Hub refuses the licence, `dpclip export RUN --license ID --output FOLDER` names another."
    return "Check the network connection, or wait a while."
