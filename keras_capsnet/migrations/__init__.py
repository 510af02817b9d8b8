"""Upgrades of stored files to the current format, applied as they are read. No other package knows a format version.

| Format | Change |
|---|---|
| 1 to 3 | Omitted what the presets and the readers supplied |
| 4 | Stores every size and setting, and the held-out rows |
| 5 | Adds optional fields, the hashes of seen examples, and the records of output files |
| 6 | Renames fields of the input schema, leaves `shift` unset, and adds `return_dict`, named inputs and regression |
| 7 | Readers infer from structure alone. Adds categories, imputation and sample rates to the input schema. |
| 8 | Adds detection, `variable_size` to the input schema, and the reader options of templates |

`models`, `model_files` and `legacy_presets` import only `support`, so that tasks can use them. `runs`, `origins` and
`legacy_readers` import `data`, because formats 1 to 3 can be completed only by reading a run's data again.
"""

from keras_capsnet.support.errors import UserError

FORMAT = 8


def require_known_format(version: int, description: object) -> None:
    if version > FORMAT:
        raise UserError(f"{description} was written by a newer keras-capsnet, in format {version}. Upgrade.")
