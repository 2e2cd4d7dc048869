"""The invitation: the file that tells a learner where a server is, and lets the learner in."""

import hashlib
import json
import re
import ssl
from dataclasses import asdict, dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from ..algorithms.encoder.inputs import Spaces
from ..core.errors import WayfoldError
from ..experts.client import ExpertLost
from ..storage.files import check_format, whole_file

FORMAT = 1
SUFFIX = ".invite"
MAX_BYTES = 65_536


@dataclass(frozen=True)
class Invitation:
    """These field names are also the keys of the file, which is JSON."""

    address: str
    """HOST:PORT."""
    certificate: str
    """The server's certificate, as PEM. The learner accepts no other."""
    secret: str = field(repr=False)

    @property
    def certificate_digest(self) -> bytes:
        return hashlib.sha256(ssl.PEM_cert_to_DER_cert(self.certificate.strip())).digest()

    def write(self, path: Path) -> None:
        with whole_file(path, personal=True) as scratch:
            scratch.write_text(json.dumps({"format": FORMAT, **asdict(self)}, indent=2) + "\n")

    @classmethod
    def read(cls, path: Path) -> "Invitation":
        """Read and check the file. No message quotes it, since it holds the secret."""
        try:
            with path.open("rb") as file:
                stored = json.loads(file.read(MAX_BYTES))
            check_format(path, int(stored["format"]), FORMAT)
            invitation = cls(stored["address"], stored["certificate"], stored["secret"])
            is_whole = split_address(invitation.address) and invitation.certificate_digest
            if is_whole and re.fullmatch("[!-~]{1,200}", invitation.secret):
                return invitation
        except WayfoldError:
            raise
        except OSError as error:
            raise WayfoldError(
                f"Cannot read the invitation {path}: {error.strerror}. Copy it here from its "
                "owner, whose `wayfold serve` writes it."
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
            pass
        raise WayfoldError(
            f"{path} is damaged, or is no invitation: it must be JSON with an address, a "
            "certificate and a secret. Copy it again from its owner."
        )


@dataclass(frozen=True)
class ServedExpert:
    """An expert that stays on its owner's server, as a job knows it."""

    invitation: Invitation
    spaces: Spaces
    resource: str
    """The Ray resource of a node that can reach the server, if the learner's own cannot."""


class NotAdmitted(ExpertLost):
    """Something answers at the invitation's address, and will hold no session with this learner."""


def find_served_expert(name: str, env_spaces: Spaces) -> ServedExpert | None:
    """Read the invitation that FILE or FILE@RESOURCE names. Returns None for any other name."""
    for path, _, resource in ((name, "", ""), name.rpartition("@")):
        if path.endswith(SUFFIX) or holds_invitation(Path(path)):
            return ServedExpert(Invitation.read(Path(path)), env_spaces, resource)
    return None


def holds_invitation(path: Path) -> bool:
    try:
        return path.is_file() and bool(Invitation.read(path))
    except (WayfoldError, OSError):
        return False


def split_address(address: str) -> tuple[str, int] | None:
    """Return the host and the port of HOST:PORT or [IPV6]:PORT, and None for anything else."""
    if not re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:.]+\]):\d+", address, re.ASCII):
        return None
    try:
        parts = urlsplit(f"//{address}")
        return str(parts.hostname), int(parts.port or 0)
    except ValueError:
        return None


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
