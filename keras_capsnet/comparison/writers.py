"""Writing a finished comparison as CSV, Markdown, LaTeX, plain text and plots."""

import re

from keras_capsnet.comparison.results import Comparison
from keras_capsnet.evaluation.results import write_table
from keras_capsnet.support import outputs

_LATEX_SYMBOLS = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}


def write_comparison(comparison: Comparison) -> None:
    directory = comparison.output_directory
    for name in ("predictions", "table", "by_fold"):
        write_table(directory / f"{name}.csv", getattr(comparison, name))
    results_by_model = comparison.results_by_model
    for name, figure in results_by_model[comparison.primary_model].plot_comparison(results_by_model).items():
        for suffix in ("png", "pdf"):
            with outputs.replace_file(directory / f"{name}.{suffix}") as temporary_path:
                figure.savefig(temporary_path, dpi=150)
    documents = {"md": format_markdown(comparison), "tex": format_latex(comparison), "txt": f"{comparison}\n"}
    for suffix, text in documents.items():
        outputs.write_text(directory / f"table.{suffix}", text)


def _get_table_rows(comparison: Comparison) -> list[list[str]]:
    table = comparison.formatted_table
    return [["", *table.columns], *map(list, table.itertuples())]


def format_markdown(comparison: Comparison) -> str:
    header, *rows = (f"| {' | '.join(row)} |" for row in _get_table_rows(comparison))
    caption = re.sub(r"[\\`*_\[\]<>|&~$!#@:]", r"\\\g<0>", comparison.description)  # it can contain a class name
    return "\n".join([caption, "", header, "|---" * header.count(" |") + "|", *rows, "", comparison.verdict, ""])


def format_latex(comparison: Comparison) -> str:
    """Return a LaTeX table, which requires the booktabs package."""
    header, *rows = map(_format_latex_row, _get_table_rows(comparison))
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_escape_latex(f'{comparison.description} {comparison.verdict}')}}}",
        rf"\begin{{tabular}}{{l{'r' * len(comparison.table)}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _format_latex_row(cells: list[str]) -> str:
    """Put the confidence intervals on a second line, so that three models fit the page width."""
    values, separators, remainders = zip(*(_escape_latex(cell).partition(" (") for cell in cells), strict=True)
    intervals = [remainder and rf"\scriptsize ({remainder}" for remainder in remainders]
    return "\n".join(" & ".join(line) + r" \\" for line in ([values, intervals] if any(separators) else [values]))


def _escape_latex(text: str) -> str:
    def escape_character(match: re.Match[str]) -> str:
        return rf"\text{_LATEX_SYMBOLS[match[0]]}{{}}" if match[0] in _LATEX_SYMBOLS else rf"\{match[0]}"

    return re.sub(r"[\\~^<>|&%$#_{}]", escape_character, text)
