"""MkDocs hooks that let the same Markdown work in a repository browser and on the generated site."""

import json
import logging
import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
RELATIVE_LINK = re.compile(r"(?<=\]\()(?![a-z]+:)[^)#\s]+(?=[)#])")
REFERENCE_ENTRY = re.compile(r"^- \[`(?P<name>[\w.]+)`\]\(\.\./(?P<module>\S+)\.py\)(?P<members>.*)$", re.MULTILINE)

logger = logging.getLogger("mkdocs.hooks")


def get_uri(path: Path) -> str:
    """Return the site's source URI for a file or directory of the repository."""
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    if path == ROOT / "README.md":
        return "index.md"
    return f"repository/{path.relative_to(ROOT).as_posix().removesuffix('.md')}.md"


def expand_entry(entry: re.Match[str]) -> str:
    """Return the mkdocstrings directive for one list item of reference.md."""
    identifier = f"{entry['module'].removesuffix('/__init__').replace('/', '.')}.{entry['name'].split('.')[-1]}"
    members = re.findall(r"`(\w+)`", entry["members"])
    options = f"heading: {entry['name']}, toc_label: {entry['name']}, members: {members}"
    return f"::: {identifier}\n    options: {{{options}}}\n"


def read_markdown(path: Path) -> str:
    """Return a page's Markdown, a directory's listing, a notebook's cells, or any other file as a code block."""
    title = f"# `{path.relative_to(ROOT).as_posix()}`\n\n"
    if path.is_dir():
        return title + "".join(f"- `{child.name}`\n" for child in sorted(path.glob("[!._]*")))
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        cells = (("".join(cell["source"]), cell["cell_type"]) for cell in json.loads(text)["cells"])
        return "\n\n".join(f"```\n{source}\n```" if cell_type == "code" else source for source, cell_type in cells)
    if path.suffix != ".md":
        return f"{title}````\n{text}\n````\n"
    return REFERENCE_ENTRY.sub(expand_entry, text) if path == DOCS / "reference.md" else text


def warn_about_unlisted_names(pages: list[Path]) -> None:
    """Warn about each `kc.` name in `pages` that reference.md lacks."""
    reference = (DOCS / "reference.md").read_text(encoding="utf-8")
    entries = [f"{entry['name']}." for entry in REFERENCE_ENTRY.finditer(reference)]
    for page in pages:
        for name in set(re.findall(r"\bkc(?:\.\w+)+", page.read_text(encoding="utf-8"))):
            if not any(entry.startswith(f"{name}.") or f"{name}.".startswith(entry) for entry in entries):
                logger.warning("%s mentions %s, which reference.md does not list.", page.name, name)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add a page for each link target outside docs/, and point the links at those pages."""
    paths = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
    warn_about_unlisted_names(paths)

    def convert_link(source: Path, link: str) -> str:
        target = (source.parent / link).resolve()
        if target.exists() and not target.is_relative_to(DOCS) and target not in paths:
            paths.append(target)
        return Path(os.path.relpath(get_uri(target), Path(get_uri(source)).parent)).as_posix()

    for path in paths:  # `convert_link` extends the list
        content = read_markdown(path)
        if path.suffix == ".md":
            content = RELATIVE_LINK.sub(lambda match, source=path: convert_link(source, match[0]), content)
        if original := files.get_file_from_path(get_uri(path)):
            original.content_string = content
        else:
            files.append(File.generated(config, get_uri(path), content=content))
    return files
