"""Files to and from the Hugging Face Hub, with a message of its own for each way that can fail."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi, errors, hf_hub_download
from huggingface_hub.utils import httpx, validate_repo_id

from hf_halluguard.errors import ArtifactError


class NotOnHubError(ArtifactError):
    """The Hub did not hand over the files, as opposed to handing over damaged ones."""


def is_repo_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return "/" in name


def download(repo_id: str, names: Sequence[str], **options: Any) -> Path:
    """Fetch the files from one commit, and return the folder that holds them."""
    with _explained(repo_id, options["revision"]):
        folder = Path(hf_hub_download(repo_id, names[0], **options)).parent
        commit = folder.parents[len(Path(options["subfolder"]).parts) - 1] if options["subfolder"] else folder
        options["revision"] = commit.name
        for name in names[1:]:
            hf_hub_download(repo_id, name, **options)
    return folder


def offers(repo_id: str, name: str, revision: str | None) -> bool:
    """Asked once. Without a network, a download would retry for half a minute."""
    try:
        with _explained(repo_id, revision):
            return HfApi().file_exists(repo_id, name, revision=revision)
    except NotOnHubError:
        return False


def read_if_present(repo_id: str, name: str, token: str | bool | None) -> bytes | None:
    with _explained(repo_id):
        if not HfApi(token=token).file_exists(repo_id, name):
            return None
        return Path(hf_hub_download(repo_id, name, token=token)).read_bytes()


def upload(repo_id: str, files: Mapping[str, bytes], *, private: bool | None, token: str | bool | None) -> str:
    api = HfApi(token=token)
    with _explained(repo_id):
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        if private and not api.repo_info(repo_id).private:
            raise ArtifactError(f"{repo_id} already exists and is public, so nothing was uploaded as private.")
        operations = [CommitOperationAdd(name, content) for name, content in files.items()]
        return api.create_commit(repo_id, operations, commit_message="Upload calibration").commit_url


@contextmanager
def _explained(repo_id: str, revision: str | None = None) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError:
        raise ArtifactError(f"{repo_id} is not the name of a Hub repo, which looks like org/name.") from None
    except errors.GatedRepoError:
        raise NotOnHubError(f"{repo_id} is gated; ask for access on its Hub page, then `hf auth login`.") from None
    except errors.RepositoryNotFoundError:
        raise NotOnHubError(
            f"There is no folder or Hub repo named {repo_id}; check the spelling, or `hf auth login` if it is private."
        ) from None
    except errors.RevisionNotFoundError:
        raise NotOnHubError(f"{repo_id} has no revision {revision}.") from None
    except errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled:
        raise NotOnHubError(f"{repo_id} is not in the local cache, and the Hub is offline or out of reach.") from None
    except errors.EntryNotFoundError:
        raise NotOnHubError(f"The Hub repo {repo_id} holds no calibration.") from None
    except errors.HfHubHTTPError as error:
        reason = error.server_message or error.response.reason_phrase
        raise NotOnHubError(f"The Hub refused {repo_id} ({error.response.status_code}): {reason}") from None
    except httpx.HTTPError as error:
        raise NotOnHubError(f"The Hub is out of reach, so {repo_id} is too: {error}") from None
