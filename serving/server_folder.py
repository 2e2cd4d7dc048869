"""What a server keeps on its owner's disk: its key, its invitations, and the log of what left.

The folder lies beside the invitations, and only its owner can open it. A restarted server finds it
again, so the invitations stay valid and the count of steps goes on.
"""

import base64
import fcntl
import hmac
import json
import secrets
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ..core.errors import WayfoldError, import_extra
from ..storage.files import OWNER_ONLY, whole_file
from .invitations import Invitation

SUFFIX, KEY, LOG, INVITATIONS = ".server", "key.pem", "sent.jsonl", "invitations"
_BEGIN_CERTIFICATE = "-----BEGIN CERTIFICATE-----"


class ServerFolder:
    """The folder of a running server, which no other server can use until it is closed.

    Each valid invitation has a file of random bytes in INVITATIONS. Its secret follows from those
    and the key, and so is stored nowhere but in the invitation itself.
    """

    def __init__(self, invitations: Sequence[Path]) -> None:
        self.path = _choose_folder(invitations)
        self.key_file, self.log_file = self.path / KEY, self.path / LOG
        self._is_new = not self.path.exists()
        self.path.mkdir(OWNER_ONLY, parents=True, exist_ok=True)
        (self.path / INVITATIONS).mkdir(OWNER_ONLY, exist_ok=True)
        self.log_file.touch(0o600)
        self._log = self.log_file.open("ab+", buffering=0)
        try:
            self._lock()
            self._key = _read_or_make(self.key_file, _new_key_and_certificate)
            self._nonces = {
                path.name: _read_or_make(self.path / INVITATIONS / path.name, secrets.token_hex)
                for path in invitations
            }
            self.steps = self._count_steps()
            """The steps whose groups or rewards have left, since the folder was made."""
        except BaseException:
            self.abandon()
            raise

    def derive_key(self, purpose: str) -> bytes:
        return hmac.digest(self._key.encode(), purpose.encode(), "sha256")

    def invitation(self, name: str, address: str) -> Invitation:
        certificate = _BEGIN_CERTIFICATE + self._key.partition(_BEGIN_CERTIFICATE)[2]
        return Invitation(address, certificate, self._secret(name))

    def holder_of(self, secret: str) -> str | None:
        """Return the name of the invitation that has this secret, even if it is revoked by now."""
        given = secret.encode(errors="replace")
        matches = (n for n in self._nonces if hmac.compare_digest(self._secret(n).encode(), given))
        return next(matches, None)

    def is_revoked(self, name: str) -> bool:
        return not (self.path / INVITATIONS / name).exists()

    def record(self, row: Mapping[str, Any]) -> None:
        """Log a reply or a refusal before it is sent. If this raises, it must not be sent."""
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        line = (json.dumps({"time": time, **row}) + "\n").encode()
        while line:  # On a full disk, a write may be cut short before the next one raises.
            line = line[self._log.write(line) :]
        self.steps += row.get("steps", 0)

    def close(self) -> None:
        self._log.close()

    def abandon(self) -> None:
        """Close it after a start that failed, and remove it if it was made for that start."""
        self.close()
        if self._is_new:
            shutil.rmtree(self.path, ignore_errors=True)

    def _secret(self, name: str) -> str:
        key = self.derive_key(f"invitation {self._nonces[name]}")
        return base64.urlsafe_b64encode(key).decode().rstrip("=")

    def _lock(self) -> None:
        try:
            fcntl.flock(self._log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise WayfoldError(
                f"Another server is using {self.path}. Stop it, or choose another `invite=`."
            ) from None

    def _count_steps(self) -> int:
        steps, line = 0, b"\n"
        with self.log_file.open("rb") as lines:
            for line in lines:
                with suppress(ValueError, AttributeError):  # A cut line's reply was never sent.
                    steps += json.loads(line).get("steps", 0)
        if not line.endswith(b"\n"):
            self._log.write(b"\n")
        return steps


def revoke_invitation(path: Path) -> None:
    if not (folders := _folders_of([path])):
        raise WayfoldError(
            f"{path} is revoked already, or no server wrote it there. On the owner's machine, give "
            "the path that `wayfold serve` was given."
        )
    for folder in folders:
        (folder / INVITATIONS / path.name).unlink()


def _folders_of(invitations: Sequence[Path]) -> set[Path]:
    return {
        folder
        for path in invitations
        for folder in path.parent.glob(f"*{SUFFIX}")
        if (folder / INVITATIONS / path.name).is_file()
    }


def _choose_folder(invitations: Sequence[Path]) -> Path:
    """The folder that knows any of these invitations, or else one that is named after the first."""
    folders = _folders_of(invitations)
    if len(folders) > 1 or len({path.parent.resolve() for path in invitations}) > 1:
        raise WayfoldError(
            "These invitations lie in different folders, or belong to different servers. Give each "
            "`invite=` a name of its own in one folder."
        )
    folder = folders.pop() if folders else invitations[0].with_suffix(SUFFIX)
    is_taken = folder.exists() and not (folder / INVITATIONS).is_dir()
    if is_taken or folder in invitations:
        raise WayfoldError(
            f"The server needs {folder} for its own files. Choose another `invite=`."
        )
    return folder


def _read_or_make(path: Path, make: Callable[[], str]) -> str:
    if not path.exists():
        with whole_file(path, personal=True) as scratch:
            scratch.write_text(make())
    return path.read_text(errors="replace")


def _new_key_and_certificate() -> str:
    """A private key and a self-signed certificate, as PEM. Learners pin it, so it never expires."""
    import_extra("cryptography", "serve")
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "wayfold")])
    valid = datetime(2000, 1, 1), datetime(9999, 12, 31)
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), *valid
    )
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    private = key.private_bytes(pem, pkcs8, serialization.NoEncryption())
    return (private + builder.sign(key, hashes.SHA256()).public_bytes(pem)).decode()
