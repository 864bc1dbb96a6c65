"""The page's files. They hold no data, so they need no token."""

from importlib.resources import files

from fastapi import APIRouter, Response

# The page is at /ui with no slash, so its relative URLs reach /v1 under any proxy's prefix.
_FILES = {
    "/ui": ("index.html", "text/html"),
    "/ui/page.css": ("page.css", "text/css"),
    "/ui/page.js": ("page.js", "text/javascript"),
    "/ui/charts.js": ("charts.js", "text/javascript"),
}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}

router = APIRouter(include_in_schema=False)


def _add_route(path: str, name: str, media_type: str) -> None:
    content = (files("joulewire_service.server.http") / "ui" / name).read_bytes()

    @router.get(path)
    async def get_file() -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)


for _path, _file in _FILES.items():
    _add_route(_path, *_file)
