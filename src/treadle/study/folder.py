"""The files of a study."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.errors import InputError
from treadle.files import read_manifest, write_json
from treadle.locks import name_lock
from treadle.ownership import is_manifest

FORMAT = 1


@dataclass(frozen=True)
class StudyFolder:
    path: Path

    @property
    def manifest(self) -> Path:
        return self.path / "study.json"

    @property
    def requests(self) -> Path:
        return self.path / "requests"

    @property
    def documents(self) -> Path:
        """The passages as the learner reads them. It is `repeat`'s material too."""
        return self.path / "documents.jsonl"

    @property
    def quiz(self) -> Path:
        return self.path / "model-written-quiz.jsonl"

    @property
    def general(self) -> Path:
        return self.path / "general-held-out.jsonl"

    @property
    def campaign(self) -> Path:
        return self.path / "campaign"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    def material(self, method: str) -> Path:
        return self.path / "material" / f"{method}.jsonl"

    def scores(self, name: str) -> Path:
        return self.path / "scores" / f"{name}.json"

    def read(self) -> dict[str, Any]:
        """The manifest, which is empty for a new folder. Anything else is refused."""
        is_used = self.path.is_file() or any(self.path.glob("[!.]*"))
        if is_manifest(self.manifest, FORMAT, "servers"):
            return read_manifest(self.manifest, FORMAT)
        if is_used:
            raise InputError(f"{self.path} holds other files and no study. Choose an empty folder.")
        return {}

    def begin(self, servers: dict[str, str]) -> None:
        """`servers` has the model of each address, so that a finished study needs no server."""
        with name_lock(self.manifest, wait=True):
            known = self.read().get("servers", {})
            write_json(self.manifest, {"format_version": FORMAT, "servers": known | servers})
        self.requests.mkdir(exist_ok=True)
