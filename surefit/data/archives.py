"""A tar or zip archive stands for the folder that it holds. It is unpacked once, beside the token caches."""

import os
import shutil
import tarfile
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

from surefit.base import storage
from surefit.base.errors import UserError, bad_data, first_line
from surefit.data.encoding import open_bytes

ENDINGS = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst")


def unpacked(path: Path) -> Path:
    """The folder of an archive's files, named by its content. Any other path stays as it is."""
    if not (path.name.lower().endswith(ENDINGS) and os.path.isfile(path)):
        return path
    try:
        home = storage.cache_home() / "unpacked"
        home.mkdir(0o700, parents=True, exist_ok=True)
        folder = home / f"{storage.hash_file(path)[:16]}-{path.name}"
        if not folder.is_dir():
            with tempfile.TemporaryDirectory(dir=home, prefix=".") as partial:
                _unpack(path, Path(partial, "files"))
                with suppress(OSError):  # another rank was quicker
                    Path(partial, "files").rename(folder)
        inner = [each for each in folder.iterdir() if not each.name.startswith((".", "__MACOSX"))]
    except UserError:
        raise
    except Exception as error:  # tar, zip and each codec raise their own kinds
        fix = "unpack it yourself, and name the folder"
        raise bad_data(f"{path} cannot be unpacked: {first_line(error)}", fix) from None
    return inner[0] if len(inner) == 1 and inner[0].is_dir() else folder


def _unpack(path: Path, folder: Path) -> None:
    def require_room(size: int) -> None:
        if size > shutil.disk_usage(folder).free / 2:
            message = f"unpacked, {path} would take over half of the free space in {storage.cache_home()}"
            raise bad_data(message, "unpack it on another disk, and name the folder")

    folder.mkdir()
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            require_room(sum(member.file_size for member in archive.infolist()))
            archive.extractall(folder)
    else:
        with open_bytes(path) as file, tarfile.open(fileobj=file, mode="r|") as stream:
            for member in (member for member in stream if not member.isdir()):
                target = (folder / member.name.lstrip("/")).resolve()
                if not (member.isfile() and target.is_relative_to(folder.resolve())):
                    raise ValueError(f"{member.name} is a link, or lies outside the archive")
                require_room(member.size)
                target.parent.mkdir(parents=True, exist_ok=True)
                with open(target, "wb") as copy:
                    shutil.copyfileobj(stream.extractfile(member), copy)  # type: ignore[arg-type]
