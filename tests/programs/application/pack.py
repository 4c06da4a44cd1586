"""pack.py KIND OUTPUT : packs the application in ./app as a wheel or an image, or checks the RECORD of a wheel."""

import base64
import csv
import gzip
import hashlib
import io
import json
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

RECORD = "app-1.0.dist-info/RECORD"
OCI = "application/vnd.oci.image"
FILES = {str(path): path.read_bytes() for path in sorted(Path("app").rglob("*")) if path.is_file()}
HELPER = FILES["app/libexec/helper"]

Member = tuple[tarfile.TarInfo, bytes]


def record_row(name: str, data: bytes) -> list[str]:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=")
    return [name, f"sha256={digest.decode()}", str(len(data))]


def wheel(output: str, more: dict[str, bytes]) -> None:
    files = FILES | more
    files["app-1.0.dist-info/METADATA"] = b"Metadata-Version: 2.1\nName: app\nVersion: 1.0\n"
    files["app-1.0.dist-info/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    record = io.StringIO()
    csv.writer(record).writerows([*(record_row(name, data) for name, data in files.items()), [RECORD, "", ""]])
    with zipfile.ZipFile(output, "w") as archive:
        for name, data in (files | {RECORD: record.getvalue().encode()}).items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100755 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)


def check_record(path: str) -> None:
    with zipfile.ZipFile(path) as archive:
        listed = [row for row in csv.reader(archive.read(RECORD).decode().splitlines()) if row[0] != RECORD]
        assert listed == [record_row(name, archive.read(name)) for name in archive.namelist() if name != RECORD]


def member(name: str, data: bytes = b"", **fields: object) -> Member:
    entry = tarfile.TarInfo(name)
    for key, value in {"size": len(data), "mode": 0o755, **fields}.items():
        setattr(entry, key, value)
    return entry, data


def tar(members: list[Member]) -> bytes:
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for entry, data in members:
            archive.addfile(entry, io.BytesIO(data))
    return out.getvalue()


def layers(more: list[Member]) -> list[bytes]:
    """Copies of the helper meet every fate that a layer can give a file."""
    note = {"SCHILY.xattr.user.note": "kept"}
    base = [
        member("./opt/", type=tarfile.DIRTYPE, mode=0o750),
        *(member(f"./opt/{name}", data) for name, data in FILES.items() if data != HELPER),
        member("./opt/app/libexec/helper", HELPER, mode=0o751, pax_headers=note),
        member("long/" + "name" * 40, type=tarfile.LNKTYPE, linkname="./opt/app/libexec/helper", mode=0o751),
        *(member(name, HELPER) for name in ["deleted/helper", "opaque/helper", "overwritten"]),
        member("link-to-overwritten", type=tarfile.LNKTYPE, linkname="overwritten"),
        member("real/", type=tarfile.DIRTYPE),
        member("alias", type=tarfile.SYMTYPE, linkname="/real"),
    ]
    second = [member(".wh.deleted"), member("opaque/kept"), member("opaque/.wh..wh..opq")]
    return [tar(base), tar(second), tar([member("overwritten", b"newer"), member("alias/helper", HELPER), *more])]


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def config(plain: list[bytes]) -> bytes:
    rootfs = {"type": "layers", "diff_ids": [f"sha256:{sha256(layer)}" for layer in plain]}
    settings = {"config": {"Healthcheck": {"Test": ["NONE"]}}, "history": [{"created_by": "pack"}] * len(plain)}
    return json.dumps({"architecture": "amd64", "os": "linux", "rootfs": rootfs, **settings}).encode()


def layout(plain: list[bytes], compressions: list[str], is_nested: bool = False) -> dict[str, bytes]:
    files = {"oci-layout": b'{"imageLayoutVersion": "1.0.0"}'}

    def blob(kind: str, data: bytes) -> dict[str, object]:
        files[f"blobs/sha256/{sha256(data)}"] = data
        return {"mediaType": f"{OCI}.{kind}", "digest": f"sha256:{sha256(data)}", "size": len(data)}

    def layer(data: bytes, compression: str) -> dict[str, object]:
        if compression == "+zstd":
            data = subprocess.run(["zstd"], input=data, stdout=subprocess.PIPE, check=True).stdout
        return blob(f"layer.v1.tar{compression}", gzip.compress(data, mtime=0) if compression == "+gzip" else data)

    parts = {"config": blob("config.v1+json", config(plain)), "layers": list(map(layer, plain, compressions))}
    manifest = blob("manifest.v1+json", json.dumps({"schemaVersion": 2, **parts}).encode())
    if is_nested:
        # As BuildKit writes it: with a platform that was not pulled, and an attestation.
        absent = manifest | {"digest": f"sha256:{'0' * 64}", "platform": {"architecture": "s390x", "os": "linux"}}
        statement = parts | {"layers": [blob("statement+json", b"{}")]}
        attestation = blob("manifest.v1+json", json.dumps({"schemaVersion": 2, **statement}).encode())
        attestation["annotations"] = {"vnd.docker.reference.digest": manifest["digest"]}
        listed = [manifest | {"platform": {"architecture": "amd64", "os": "linux"}}, absent, attestation]
        manifest = blob("index.v1+json", json.dumps({"schemaVersion": 2, "manifests": listed}).encode())
    manifest["annotations"] = {"org.opencontainers.image.ref.name": "v1"}
    return files | {"index.json": json.dumps({"schemaVersion": 2, "manifests": [manifest]}).encode()}


def write_layout(output: str, more: list[Member]) -> None:
    for name, data in layout(layers(more), ["+zstd", "", "+gzip"]).items():
        Path(output, name).parent.mkdir(parents=True, exist_ok=True)
        Path(output, name).write_bytes(data)


def docker_save(output: str, is_oci: bool) -> None:
    plain = layers([])
    names = [f"blobs/sha256/{sha256(layer)}" if is_oci else f"{sha256(layer)}/layer.tar" for layer in plain]
    config_name = f"blobs/sha256/{sha256(config(plain))}" if is_oci else f"{sha256(config(plain))}.json"
    files = (
        layout(plain, [""] * 3, is_nested=True)
        if is_oci
        else {config_name: config(plain), **dict(zip(names, plain, strict=True))}
    )
    files["manifest.json"] = json.dumps([{"Config": config_name, "RepoTags": ["app:v1"], "Layers": names}]).encode()
    files["repositories"] = json.dumps({"app": {"v1": sha256(plain[-1])}}).encode()
    Path(output).write_bytes(tar([member(name, data) for name, data in files.items()]))


def main(kind: str, output: str) -> None:
    match kind:
        case "wheel" | "hostile-wheel":
            wheel(output, {"app/a, copy" if kind == "wheel" else "../escaped": HELPER})
        case "check-record":
            check_record(output)
        case "layout" | "hostile-layout":
            write_layout(output, [] if kind == "layout" else [member("../escaped", HELPER)])
        case _:
            docker_save(output, is_oci=kind == "new-docker")


main(*sys.argv[1:])
