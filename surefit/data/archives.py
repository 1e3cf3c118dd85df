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
        folder = home / f"{storage.hash_file_once(path)[:16]}-{path.name}"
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


def forget(folder: Path) -> None:
    """Delete what was unpacked, if this folder is of an archive."""
    home = storage.cache_home() / "unpacked"
    if folder.is_relative_to(home):
        storage.remove(home / folder.relative_to(home).parts[0])


def _unpack(path: Path, folder: Path) -> None:
    folder.mkdir()
    room = shutil.disk_usage(folder).free / 2

    def take_room(size: int) -> None:
        nonlocal room
        room -= size
        if room < 0:
            message = f"unpacked, {path} would take over half of the free space in {storage.cache_home()}"
            raise bad_data(message, "unpack it on another disk, and name the folder")

    def checked(member: tarfile.TarInfo, place: str) -> tarfile.TarInfo:
        take_room(member.size)
        return tarfile.data_filter(member, place)  # refuses whatever leads out of the folder

    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            take_room(sum(member.file_size for member in archive.infolist()))
            archive.extractall(folder)
        return
    with open_bytes(path) as file, tarfile.open(fileobj=file, mode="r|") as stream:
        stream.extractall(folder, filter=checked)
        if file.tell() < stream.offset + tarfile.BLOCKSIZE:  # tarfile takes a cut at a header for the end
            raise bad_data(f"{path} is cut short", "copy or download it again")
