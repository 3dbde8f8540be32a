"""An operator gives these settings as BLOCKPORT_* environment variables, and a few of them as flags."""

import difflib
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import unquote, urlsplit

from pydantic import (
    Field,
    HttpUrl,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict
from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from blockport.converters.core.options import PositiveSize
from blockport.converters.formats import registry
from blockport.errors import UsageError
from blockport.model.config.section import known
from blockport.service.infra import logs
from blockport.service.infra.limits import Limits
from blockport.service.infra.presence import DEFAULT_TIMEOUT_SECONDS

_PREFIX = "BLOCKPORT_"
_CLIENT_VARIABLES = ("BLOCKPORT_TOKEN", "BLOCKPORT_SERVER")
_BUCKET = re.compile(r"s3://[a-z0-9][a-z0-9.-]{1,61}[a-z0-9](/(?!\.\.?(/|$))[\w.-]+)*", re.ASCII)
_SEVERAL_HOSTS = re.compile(r"(?P<start>[\w+]+://([^@]*@)?+)(?P<hosts>[^/?@]*,[^/?@]*)(?P<rest>/.*)")

Port = Annotated[int, Field(ge=0, le=65535)]
_DAY = 24 * 3600


def _parse_url(text: str) -> URL:
    """libpq lists several hosts before the path, whereas SQLAlchemy takes them only in the query."""
    if not (match := _SEVERAL_HOSTS.fullmatch(text)):
        return make_url(text)
    url = make_url(match["start"] + match["rest"])
    places = [urlsplit(f"//{place}") for place in match["hosts"].split(",")]
    query = {
        "host": ",".join(unquote(place.hostname or "") for place in places),
        "port": ",".join(str(place.port or "") for place in places),
        "target_session_attrs": "read-write",  # Otherwise the first host that answers is taken, even a standby.
    }
    return url.set(query={**query, **url.query})


class Settings(BaseSettings, Limits):
    model_config = SettingsConfigDict(env_prefix=_PREFIX, env_ignore_empty=True, frozen=True)

    host: str = "127.0.0.1"
    port: Port = 8000
    worker_port: Port | None = None
    public_url: HttpUrl | None = None
    log_format: logs.Format = "auto"
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    data_dir: Path = Path("blockport-data")
    database_url: SecretStr | None = None
    database_password: SecretStr | None = None
    bucket: str | None = None
    s3_endpoint: HttpUrl | None = None
    s3_region: str | None = Field(default=None, pattern=r"^[\w-]+$")
    s3_access_key_id: SecretStr | None = None
    s3_secret_access_key: SecretStr | None = None

    concurrent_jobs: int = Field(default=2, ge=1)
    concurrent_gpu_jobs: int = Field(default=1, ge=0)
    max_job_seconds: float = Field(default=_DAY, gt=0)
    max_job_memory: PositiveSize | None = None
    job_retries: int = Field(default=12, ge=0)
    retry_seconds: float = Field(default=1, gt=0, le=300)
    worker_timeout_seconds: float = Field(default=DEFAULT_TIMEOUT_SECONDS, ge=1, le=_DAY)
    drain_seconds: float = Field(default=60, ge=0, le=7 * _DAY)
    batch_roots: Annotated[tuple[Path, ...], NoDecode] = ()
    judges: Annotated[dict[str, Path], NoDecode] = {}
    hub_endpoint: HttpUrl | None = None
    hub_token: SecretStr | None = None

    @property
    def is_fleet(self) -> bool:
        return self.database_url is not None

    @property
    def postgres_url(self) -> URL:
        try:
            url = _parse_url(known(self.database_url).get_secret_value().strip())
        except (ArgumentError, ValueError):
            url = None
        if url is None or url.drivername not in ("postgres", "postgresql", "postgresql+psycopg") or not url.database:
            raise UsageError(
                "BLOCKPORT_DATABASE_URL must look like postgresql://USER@HOST:5432/DATABASE. Write it in that form."
            )
        password = self.database_password.get_secret_value() if self.database_password else url.password
        return url.set(drivername="postgresql+psycopg", password=password)

    def judge_for(self, target: str) -> Path | None:
        """Return the interpreter that judges conversions to this target. That of `hf` serves each `hf:TYPE` too."""
        return self.judges.get(target) or self.judges.get(target.partition(":")[0])

    def misspellings(self) -> list[str]:
        """List warnings about variables that resemble a setting. Other programs may use the same prefix."""
        names = [_PREFIX + name.upper() for name in type(self).model_fields]
        unknown = (name for name in os.environ if name.startswith(_PREFIX) and name not in (*names, *_CLIENT_VARIABLES))
        return [
            f"{name} is not a setting, and is ignored. Did you mean {close[0]}?"
            for name in unknown
            if (close := difflib.get_close_matches(name, names, 1, 0.85))
        ]

    @model_validator(mode="after")
    def _in_pairs(self) -> Self:
        for pair in (("database_url", "bucket"), ("s3_access_key_id", "s3_secret_access_key")):
            given, absent = sorted(pair, key=lambda name: getattr(self, name) is None)
            if getattr(self, given) is not None and getattr(self, absent) is None:
                raise UsageError(
                    f"{_PREFIX}{given.upper()} is set, so {_PREFIX}{absent.upper()} must be too. Set both, or neither."
                )
        if self.is_fleet:
            _ = self.postgres_url
        return self

    @field_validator("log_format", "log_level", mode="before")
    @classmethod
    def _in_any_case(cls, value: str) -> str:
        return value.strip().lower()

    @field_validator("bucket")
    @classmethod
    def _bucket_url(cls, value: str | None) -> str | None:
        if value is None:
            return None
        if not _BUCKET.fullmatch(url := "s3://" + value.strip().removeprefix("s3://").rstrip("/")):
            raise ValueError("Write it as s3://BUCKET or s3://BUCKET/FOLDER")
        return url

    @field_validator("batch_roots", mode="before")
    @classmethod
    def _existing_folders(cls, value: str | tuple[Path, ...]) -> tuple[Path, ...]:
        names = filter(None, value.split(os.pathsep)) if isinstance(value, str) else value
        roots = tuple(Path(os.path.realpath(Path(name).expanduser())) for name in names)
        if missing := [root for root in roots if not root.is_dir()]:
            raise ValueError(f"{missing[0]} is not a folder")
        return roots

    @field_validator("judges", mode="before")
    @classmethod
    def _interpreters_by_target(cls, value: str | dict[str, Path]) -> dict[str, Path]:
        if not isinstance(value, str):
            return value
        pairs = (entry.partition("=") for entry in value.split(",") if entry.strip())
        judges = {target.strip(): Path(python.strip()) for target, _, python in pairs}
        if not all(python.is_absolute() for python in judges.values()):
            raise ValueError("Write it as TARGET=/path/to/python, with commas between several")
        if unknown := sorted(judges.keys() - registry.targets().keys()):
            raise ValueError(f"{unknown[0]} is not a target, such as fast-llm or hf")
        return judges

    # These two raise UsageError, which pydantic lets through, since its own errors quote the value.
    @field_validator("hub_endpoint", "s3_endpoint", mode="before")
    @classmethod
    def _without_credentials(cls, value: object, info: ValidationInfo) -> object:
        if "@" in str(value):
            others = "BLOCKPORT_HUB_TOKEN" if info.field_name == "hub_endpoint" else "BLOCKPORT_S3_ACCESS_KEY_ID"
            raise UsageError(f"{_PREFIX}{known(info.field_name).upper()} cannot hold credentials. Set {others}.")
        return value

    @field_validator("hub_token", "s3_access_key_id", "s3_secret_access_key")
    @classmethod
    def _fit_for_a_header(cls, value: SecretStr | None, info: ValidationInfo) -> SecretStr | None:
        secret = value.get_secret_value().strip() if value else ""
        if not (secret.isascii() and secret.isprintable()):
            raise UsageError(
                f"{_PREFIX}{known(info.field_name).upper()} has characters that no token has. Copy it again."
            )
        return SecretStr(secret) if secret else None

    @classmethod
    def load(cls, **options: Any) -> Self:
        """Read the environment. An option that is not None takes precedence."""
        given = {name: value for name, value in options.items() if value is not None}
        try:
            return cls(**given)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            spelling = f"--{name.replace('_', '-')}" if name in given else _PREFIX + name.upper()
            raise UsageError(
                f"{spelling} cannot be {first['input']!r}. {first['msg'].removeprefix('Value error, ')}. "
                "Correct it, or leave it unset."
            ) from None
