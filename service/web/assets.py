"""This module serves the scripts, styles and icon, so that pages load nothing from another host."""

import hashlib
from functools import cache
from importlib.resources import files

from fastapi import APIRouter, Response

from blockport.service.access.guard import Access
from blockport.service.infra.errors import NotFoundError

router = APIRouter()

_OWN = files("blockport.service.web") / "static"
_SWAGGER = files("fastapi_swagger.resources")
_FOLDERS = {
    "style.css": _OWN,
    "pages.js": _OWN,
    "drafts.js": _OWN,
    "forms.css": _OWN,
    "upload.js": _OWN,
    "transfer.js": _OWN,
    "sha256.js": _OWN,
    "docs.js": _OWN,
    "icon.svg": _OWN,
    "swagger-ui.css": _SWAGGER,
    "swagger-ui-bundle.js": _SWAGGER,
}
_MEDIA_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


@cache
def url(asset: str) -> str:
    """Return the asset's URL. It changes with the content, so a browser can cache the file for good."""
    return f"/static/{asset}?v={hashlib.sha256((_FOLDERS[asset] / asset).read_bytes()).hexdigest()[:12]}"


@router.get("/static/{asset}")
@Access(public=True)
def get_asset(asset: str) -> Response:
    if asset not in _FOLDERS:
        raise NotFoundError(f"The pages have no file {asset!r}. Reload the page.")
    headers = {"Cache-Control": "public, max-age=31536000, immutable", "X-Content-Type-Options": "nosniff"}
    return Response((_FOLDERS[asset] / asset).read_bytes(), 200, headers, _MEDIA_TYPES[asset.rpartition(".")[2]])
