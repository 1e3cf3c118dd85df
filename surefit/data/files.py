"""Find the data files behind a path, a folder, a glob, a .list file, an archive or a Hub name."""

import glob
import os
import re
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from surefit.base import commands, libraries, storage
from surefit.base.errors import Finding, UserError, bad_data, first_line
from surefit.base.storage import read_json
from surefit.data import limits
from surefit.data.encoding import open_bytes, open_text
from surefit.data.tally import Tally
from surefit.options import Options

ROW_FILES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".xlsx")
SUFFIXES = (*ROW_FILES, ".txt", ".text", ".md")
VALIDATION_SPLITS = ("validation", "valid", "dev")
_HELD_OUT_NAME = re.compile(r"(?<![a-zA-Z])(test(ing)?|eval(uation)?|val(id|idation)?|dev)(?![a-zA-Z])")
_METADATA = re.compile(r"(?i)(licen[cs]e|copying|notice|citation|checksums?|(sha|md)\d+(sums?)?)\.(txt|md)")
_OF_A_RUN = re.compile(
    r"run\.json|metrics\.jsonl|loss\.png|trained_rows\.npz|(superseded-)*checkpoint-\d+|tensorboard|wandb"
)


def suffix(path: Path) -> str:
    """The extension that names the file's format, such as ".jsonl" for data.jsonl.gz."""
    return Path(re.sub(r"\.(gz|zst|bz2|xz)$", "", path.name.lower())).suffix


def is_foreign_cache(path: Path) -> bool:
    """Whether this is a token cache that another tool left beside the data: a pickle, never to be opened."""
    return "cached_lm_" in path.name or path.name.startswith("_cache_")


def _splits(opts: Options) -> dict[str, list[Path]]:
    """The files of each split of --train_file or --dataset_name."""
    name = opts.train_file or opts.dataset_name or ""
    folder = unpacked(Path(name).expanduser())
    if (folder / "dataset_dict.json").is_file():
        names = read_json(folder / "dataset_dict.json").get("splits", [])
        return {split: find_files(str(folder / split)) for split in names}
    is_local = opts.train_file or (os.path.exists(folder) and not opts.dataset_config_name)
    if not is_local:
        return _hub_splits(name, opts.dataset_config_name)
    files = _without_outputs(name, opts)
    if os.path.isdir(folder) and opts.data_rules.finds_splits:
        return _splits_by_name(folder, files)
    return {"train": files}


def _splits_by_name(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    """Assign files to splits by their names, as `datasets` does. A file in no split is for training."""
    if not any(_HELD_OUT_NAME.search(os.path.relpath(path, folder)) for path in files):
        return {"train": files}
    libraries.require(f"telling the splits of {folder} apart", "datasets")
    from datasets import data_files as named  # slow to import, and most folders do not need it

    base = glob.escape(str(folder.absolute()))
    splits = {}
    left = files
    for split, found in named.DataFilesDict.from_patterns(named.get_data_patterns(base), base).items():
        if split != "train":
            paths = set(map(os.path.abspath, found))
            splits[str(split)] = [path for path in files if os.path.abspath(path) in paths]
            left = [path for path in left if path not in splits[str(split)]]
    splits = {split: own for split, own in ({"train": left} | splits).items() if own}
    return splits if len(splits) > 1 else {"train": files}


def unused_splits(opts: Options, used: Collection[Path]) -> list[str]:
    """The names of the data folder's splits that contain none of the `used` files."""
    if not os.path.isdir(unpacked(Path(opts.train_file or opts.dataset_name or "").expanduser())):
        return []
    return [split for split, files in _splits(opts).items() if set(files).isdisjoint(used)]


def find_data(opts: Options) -> tuple[list[Path], list[Path]]:
    """The training files and the validation files."""
    name = opts.train_file or opts.dataset_name or ""
    splits = _splits(opts)

    def split(flag: str, wanted: str) -> list[Path]:
        if wanted not in splits:
            message = f"{name} has no {wanted} split, only {', '.join(splits)}"
            raise bad_data(message, f"name one of them with --{flag}")
        return splits[wanted]

    train = split("dataset_train_split", opts.dataset_train_split or "train")
    if opts.validation_file or opts.validation_split_percentage:
        validation = _without_outputs(opts.validation_file, opts) if opts.validation_file else []
        if opts.data_rules.leaves_out_rows:
            # The validation file may lie in the training folder. Leave it out, unless nothing would remain.
            held_out = {path.resolve() for path in validation}
            train = [path for path in train if path.resolve() not in held_out] or train
        return train, validation
    if opts.dataset_test_split:
        return train, split("dataset_test_split", opts.dataset_test_split)
    # TRL evaluates on the test split. Here that happens only if a flag asks for evaluation.
    candidates = (*VALIDATION_SPLITS, "test") if opts.evaluation_flag else VALIDATION_SPLITS
    for candidate in candidates:
        if candidate in splits and splits[candidate] is not train:
            return train, splits[candidate]
    return train, []


def _without_outputs(name: str, opts: Options) -> list[Path]:
    return data_files(name, (opts.output_dir, opts.data_cache_dir), opts.data_rules.skips_licences)


def data_files(name: str, written: Iterable[str | None] = (), skips_licences: bool = True) -> list[Path]:
    """The files of a folder or a glob, except licences, a run's own files, and the folders in `written`."""
    files = find_files(name)
    path = unpacked(commands.shipped_path(name))
    if path.is_file():
        return files
    before_the_glob = Path(re.sub(r"[^/]*[*?[].*", "", name)).expanduser()
    root = (path if os.path.isdir(path) else before_the_glob).resolve()
    outputs = (Path(each).expanduser().resolve() for each in written if each)
    # An output folder that contains the whole data folder must not hide the data.
    excluded = [output for output in outputs if not root.is_relative_to(output)]
    kept = []
    for file in files:
        if not (is_of_a_run(file) or any(map(file.resolve().is_relative_to, excluded))):
            kept.append(file)
    if skips_licences:
        kept = [path for path in kept if not _METADATA.fullmatch(path.name)]
    if not kept:
        raise bad_data(f"{name} holds no data, only files such as {files[0]}", "name the data's own files")
    return kept


def is_of_a_run(path: Path) -> bool:
    """Whether a training run wrote this file, or a folder above it."""
    for inner in (path, *path.parents):
        if inner.name == "sweep" and (inner / "sweep.json").is_file():
            return True
        record = inner.parent / "run.json"
        if record.is_file():
            run = read_json(record)
            if "identity" in run:  # other tools write a run.json too
                return inner.name in run["exported"] or bool(_OF_A_RUN.fullmatch(inner.name))
    return False


def find_files(name: str, lists: tuple[Path, ...] = ()) -> list[Path]:
    """The files behind one name, in a fixed order. `lists` are the .list files that led here."""
    path = unpacked(Path(name).expanduser() if lists else commands.shipped_path(name))
    if os.path.isdir(path):
        files = _in_folder(path)
    elif os.path.isfile(path):
        files = _in_list(path, lists) if suffix(path) == ".list" else [path]
    elif os.path.exists(path):
        raise bad_data(f"{name} is a pipe or a device, which cannot be read twice", "save the data as a file")
    else:
        files = []
        for match in map(Path, sorted(glob.glob(str(path), recursive=True))):
            if match.is_file() and not is_foreign_cache(match):
                found = unpacked(match)
                files += _in_folder(found) if found.is_dir() else [found]
        if not files and lists:
            message = f"{name} (named in {lists[-1]}): no such file or folder"
            raise bad_data(message, "paths in a .list are relative to the list")
        if not files:
            raise bad_data(f"{name}: no such file or folder", f"check the path, from {Path.cwd()}")
    if not files:
        forget_unpacked(path)
        raise bad_data(
            f"{name} holds no data files",
            f"data files end in {', '.join(SUFFIXES)}, and may be compressed; name an archive itself",
        )
    return files


def _in_folder(folder: Path) -> list[Path]:
    if (folder / "dataset_dict.json").is_file():
        raise bad_data(f"{folder} holds several splits", f"name one, such as {folder / 'validation'}")
    if saved := read_json(folder / "state.json").get("_data_files"):  # written by `save_to_disk`
        return [folder / entry["filename"] for entry in saved]
    return [path for path in _visible_files(folder) if suffix(path) in SUFFIXES]


def _visible_files(folder: Path) -> list[Path]:
    return [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file()
        and not (is_foreign_cache(path) or path.name.lower().startswith("readme."))
        and not any(part.startswith((".", "~$", "__MACOSX")) for part in path.relative_to(folder).parts)
    ]


def passed_over(name: str, cache_folder: Path | None = None) -> list[Finding]:
    """A warning about the files in a data folder that are not read because their extension is unknown."""
    folder = unpacked(Path(name).expanduser())
    files = _visible_files(folder) if os.path.isdir(folder) else []
    unknown = (path for path in files if suffix(path) not in SUFFIXES and not is_of_a_run(path))
    unread = [path for path in unknown if not _METADATA.fullmatch(f"{path.stem}.txt")]
    # The cache's own files are no data, unless the data is an archive that was unpacked into the cache.
    if cache_folder and not folder.resolve().is_relative_to(cache_folder):
        unread = [path for path in unread if not path.resolve().is_relative_to(cache_folder)]
    if not unread:
        return []
    message = f"{len(unread):,} files of unknown kinds are left out, such as {unread[0]}"
    return [Finding("bad-data", "warning", message, "unpack or rename them, or name them in a .list")]


def _in_list(path: Path, lists: tuple[Path, ...]) -> list[Path]:
    if path.resolve() in [outer.resolve() for outer in lists]:
        raise bad_data(f"{path} lists itself", "remove that line")
    with open_text(path, None, Tally()) as file:
        names = [
            line.strip() for line in limits.lines(path, file) if line.strip() and not line.startswith("#")
        ]
    paths = [path.parent / Path(os.fsdecode(name.encode())).expanduser() for name in names]
    return [found for listed in paths for found in find_files(str(listed), (*lists, path))]


def _hub_splits(name: str, config: str | None) -> dict[str, list[Path]]:
    libraries.require(f"the Hub dataset {name}", "datasets")
    import datasets  # slow to import, and local files do not need it

    try:
        loaded = datasets.load_dataset(name, config)
    except Exception as error:  # the Hub, its cache and the builders each raise their own kinds
        raise bad_data(
            f"cannot load the dataset {name}: {first_line(error)}",
            "check the name and the network, or download the data and pass --train_file",
        ) from None
    return {split: [Path(file["filename"]) for file in data.cache_files] for split, data in loaded.items()}


# A tar or zip archive stands for the folder that it holds. It is unpacked once, beside the token caches.


ARCHIVE_ENDINGS = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst")


def unpacked(path: Path) -> Path:
    """The folder of an archive's files, named by its content. Any other path stays as it is."""
    if not (path.name.lower().endswith(ARCHIVE_ENDINGS) and os.path.isfile(path)):
        return path
    try:
        home = storage.cache_home() / "unpacked"
        home.mkdir(0o700, parents=True, exist_ok=True)
        folder = home / f"{storage.hash_file_once(path)[:16]}-{path.name}"
        if not folder.is_dir():
            with tempfile.TemporaryDirectory(dir=home, prefix=".") as partial:
                _unpack(path, Path(partial, "files"))
                with suppress(OSError):  # another rank has unpacked the same archive in the meantime
                    Path(partial, "files").rename(folder)
        inner = [each for each in folder.iterdir() if not each.name.startswith((".", "__MACOSX"))]
    except UserError:
        raise
    except Exception as error:  # tar, zip and each codec raise their own kinds
        fix = "unpack it yourself, and name the folder"
        raise bad_data(f"{path} cannot be unpacked: {first_line(error)}", fix) from None
    return inner[0] if len(inner) == 1 and inner[0].is_dir() else folder


def forget_unpacked(folder: Path) -> None:
    """Delete the unpacked copy of an archive, if this folder is one or lies within one."""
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
        return tarfile.data_filter(member, place)  # refuses paths and links that lead out of the folder

    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            take_room(sum(member.file_size for member in archive.infolist()))
            archive.extractall(folder)
        return
    with open_bytes(path) as file, tarfile.open(fileobj=file, mode="r|") as stream:
        stream.extractall(folder, filter=checked)
        # tarfile mistakes an archive that is truncated at a member's header for a complete one.
        if file.tell() < stream.offset + tarfile.BLOCKSIZE:
            raise bad_data(f"{path} is cut short", "copy or download it again")
