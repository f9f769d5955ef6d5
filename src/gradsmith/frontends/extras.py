"""The packages that only an importer needs."""

from importlib import import_module

from gradsmith.errors import UnsupportedError


def require_extra(package: str, models: str) -> None:
    """Say what to install if `package` is missing. Our extra for it has the same name."""
    try:
        import_module(package)
    except ImportError as error:
        raise UnsupportedError(
            f"{models} models need the {package} package, which cannot be imported: {error}",
            hint=f'pip install "gradsmith[{package}]"',
        ) from error
