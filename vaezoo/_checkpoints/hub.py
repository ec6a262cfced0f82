"""Downloads an autoencoder's files, and no others, through huggingface-hub."""

import errno
from pathlib import Path
from typing import Any

from .._errors import CheckpointError, NotFoundError, WriteError
from .._registry import RECORDS, RENAMED, Record
from .folders import Found, find


def known(repo: str, file: str | None = None) -> Record | None:
    """The record that is published in this repo. Of several, the one that is `file`."""
    names = {name.lower() for name in _spellings(repo)}
    found = [r for r in RECORDS.values() if names & {str(r.repo).lower(), r.original[0].lower() if r.original else ""}]
    found = [record for record in found if not record.lies_beside_a_vae]
    if len(found) > 1:
        found = [r for r in found if file and file in (r.file, r.original and r.original[1])]
    return found[0] if found else None


def download(repo: str, file: str | None, subfolder: str | None, variant: str | None, options: dict[str, Any]) -> Found:
    first, *others = _spellings(repo)
    try:
        return _Repo(first, options).download(file, subfolder, variant)
    except NotFoundError as error:
        for name in others:
            try:
                return _Repo(name, options).download(file, subfolder, variant)
            except NotFoundError:
                continue
        raise error


def download_url(url: str, options: dict[str, Any]) -> Path:
    """A file that is not on the hub. It is kept in the hub's cache, and the hub's offline switches apply."""
    import torch.hub
    from huggingface_hub import constants

    path = Path(options.get("cache_dir") or constants.HF_HUB_CACHE) / "vaezoo" / url.rpartition("/")[2]
    if path.is_file() and not options.get("force_download"):
        return path
    if constants.HF_HUB_OFFLINE or options.get("local_files_only"):
        raise NotFoundError(
            f"{url}: is not in the local cache, and offline mode is on. Download it, and load that file."
        )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(path))
    except OSError as error:
        raise _failure(url, "it", error) from error
    return path


def _failure(source: str, file: str, error: Exception) -> CheckpointError:
    if isinstance(error, OSError) and error.errno and (error.filename or error.errno == errno.ENOSPC):
        return WriteError(
            f"{source}: the download cannot be written to {error.filename or 'the cache'}: {error.strerror}. "
            "Set HF_HOME or pass cache_dir= to use another folder."
        )
    return NotFoundError(f"{source}: downloading {file} failed ({' '.join(str(error).split())[:200]}).")


def _spellings(repo: str) -> list[str]:
    owner, _, name = repo.partition("/")
    return [repo, f"{RENAMED[owner]}/{name}"] if owner in RENAMED else [repo]


class _Repo:
    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self.name, self.options, self.unreachable, self.resolved = name, dict(options), "", False

    def download(self, file: str | None, subfolder: str | None, variant: str | None) -> Found:
        record = known(self.name)
        if record and file is None and subfolder is None:
            if (
                record.original
                and record.repo != record.original[0]
                and self.name.lower() == record.original[0].lower()
            ):
                file = record.original[1]
            elif record.file:
                file = record.file
            else:
                subfolder = record.subfolder or ""
        if file is not None:
            if weights := self.fetch(f"{subfolder}/{file}" if subfolder else file):
                return Found(weights, None)
        else:
            for place in ["vae", ""] if subfolder is None else [subfolder]:
                if found := find(
                    self.fetch, place, [variant] if variant else [None, "fp16", "bf16"], needs_config=True
                ):
                    return found
        if self.unreachable:
            raise NotFoundError(
                f"{self.name}: is not in the local cache, and {self.unreachable}. Download it once with a connection, "
                "or load a local file or folder."
            )
        wanted = file or f"autoencoder{f' of the variant {variant!r}' if variant else ''} in the diffusers layout"
        raise NotFoundError(
            f"{self.name}: the hub has no {wanted} there. Give subfolder=, or name a file as '{self.name}/FILE'. "
            "A mirror may also lack the repo."
        )

    def fetch(self, name: str) -> Path | None:
        from huggingface_hub import constants, errors, hf_hub_download

        record = known(self.name)
        try:
            return Path(hf_hub_download(self.name, name, library_name="vaezoo", **self.options))
        except errors.GatedRepoError as error:
            raise NotFoundError(
                f"{self.name}: is gated. Accept its terms at https://huggingface.co/{self.name}, then log in with "
                f"`hf auth login`, set HF_TOKEN or pass token=. {record.advice_if_gated if record else ''}".strip()
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise NotFoundError(
                f"{self.name}: is neither a local path nor a hub repo that you can see. Check the spelling; for a "
                "private repo, log in with `hf auth login`, set HF_TOKEN or pass token=."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise NotFoundError(f"{self.name}: has no revision {self.options.get('revision')!r}.") from error
        except errors.LocalEntryNotFoundError as error:
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if status == 404:  # A mirror may not say which part is missing, and may serve files by commit only.
                return self.fetch(name) if self.resolve() else None
            if status in (401, 403):
                raise self.refusal(error.__cause__, status) from error
            offline = constants.HF_HUB_OFFLINE or self.options.get("local_files_only")
            cause = f"the hub refused the request (HTTP {status})" if status else "the hub cannot be reached"
            self.unreachable = self.unreachable or ("offline mode is on" if offline else cause)
            self.options |= {"local_files_only": True, "force_download": False}  # No waiting for each further name.
            return None
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # The HTTP client, and so its errors, changes between versions of the library.
            if (status := getattr(getattr(error, "response", None), "status_code", None)) in (401, 403):
                raise self.refusal(error, status) from error
            raise _failure(self.name, name, error) from error

    def refusal(self, error: Any, status: int) -> NotFoundError:
        said = " ".join(
            str(getattr(error, "server_message", None) or "Check its name, and if it is private, the token.").split()
        )[:400]
        return NotFoundError(f"{self.name}: the hub refused the request (HTTP {status}): {said}")

    def resolve(self) -> bool:
        """Replace the branch or tag by its commit, once. Whether that was done."""
        import huggingface_hub

        # Older versions of the library cannot record the commit, and a download by it would not be found offline.
        if self.resolved or not hasattr(huggingface_hub, "resolve_revision"):
            return False
        self.resolved = True
        options = {key: value for key, value in self.options.items() if key != "force_download"}
        try:
            self.options["revision"] = huggingface_hub.resolve_revision(self.name, **options)
        except Exception:  # The 404 stands.
            return False
        return True
