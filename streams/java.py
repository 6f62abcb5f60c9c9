"""What the local Kafka runs on: the machine's Java, and jars from Maven Central in a cache of reweigh's own."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

from jgo.constants import MAVEN_CENTRAL_URL
from jgo.maven import MavenContext

from reweigh.experts.errors import UsageError

OLDEST_JAVA = 17
HOMEBREW_PREFIXES = ("/opt/homebrew", "/usr/local")


def find_java() -> Path:
    """Return the first Java that is recent enough: in JAVA_HOME, on PATH, or Homebrew's, which is in neither."""
    home, brew = os.environ.get("JAVA_HOME"), os.environ.get("HOMEBREW_PREFIX")
    places = [f"{home}/bin/java"] if home else []
    places += ["java", *(f"{prefix}/opt/openjdk/bin/java" for prefix in ([brew] if brew else HOMEBREW_PREFIXES))]
    found = "Java not found"
    for java in filter(None, map(shutil.which, places)):
        # Without Java, macOS still has a `java`, which prints no version.
        output = subprocess.run([java, "-version"], capture_output=True, text=True, errors="replace").stderr
        if version := re.search(r'version "((\d+)[^"]*)"', output):
            if int(version[2]) >= OLDEST_JAVA:
                return Path(java).absolute()
            found = f"{java} is version {version[1]}"
    raise UsageError(
        f"the local Kafka needs Java {OLDEST_JAVA} or later; install it (Debian and Ubuntu: apt install "
        f"default-jre-headless; macOS: brew install openjdk) or set JAVA_HOME. {found}."
    )


def kafka_jars() -> list[Path]:
    lines = files("reweigh.streams").joinpath("broker_jars.txt").read_text().splitlines()
    checksums = dict(line.split() for line in lines if not line.startswith("#"))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "reweigh", "jars")
    return fetch_jars(checksums, cache, MAVEN_CENTRAL_URL)


def fetch_jars(checksums: Mapping[str, str], cache: Path, repository: str) -> list[Path]:
    """Return the jars with these coordinates, downloading each that is missing or has another SHA-256."""
    maven = MavenContext(repo_cache=cache, local_repos=[], remote_repos={"central": repository})

    def fetch(coordinates: str, checksum: str) -> Path:
        group, name, version = coordinates.split(":")
        for _ in range(2):  # the first try may find what an interrupted download left
            jar: Path = maven.project(group, name).at_version(version).artifact().resolve()
            if hashlib.sha256(jar.read_bytes()).hexdigest() == checksum:
                return jar
            jar.unlink()
        raise UsageError(f"the download of {coordinates} has the wrong checksum; check your proxy, and try again")

    try:
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return [fetch(coordinates, checksum) for coordinates, checksum in checksums.items()]
    except (OSError, RuntimeError) as error:
        raise UsageError(
            f"cannot download Apache Kafka from Maven Central into {cache}, which is needed once; "
            f"check the network, or set XDG_CACHE_HOME. {error}"
        ) from None
