"""The errata that ADCIS publishes for Messidor-1, and has not applied to its archives.

An image is known by the date and the number that begin its name, as in 20051020_63045_0100_PP.tif.
"""

import pandas as pd

GRADES = {"20051020_63045": "0", "20051020_64007": "3", "20051020_63936": "1", "20060523_48477": "3"}
# Base33 has these images twice: the name that is left out, and the name that is kept.
DUPLICATES = {
    "20051202_54744": "20051202_55582",
    "20051202_40508": "20051202_41076",
    "20051202_41238": "20051202_48287",
    "20051202_41260": "20051202_48586",
    "20051202_54530": "20051202_55457",
    "20051205_33025": "20051202_55626",
    "20051202_55607": "20051202_54783",
    "20051202_41034": "20051202_48575",
    "20051205_35099": "20051205_32966",
    "20051202_54555": "20051202_55484",
    "20051205_35110": "20051205_32981",
    "20051202_54611": "20051202_55562",
    "20051202_55498": "20051202_54547",
}
ID_LENGTH = len("20051020_63045")


def corrected(rows: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """The rows with the errata applied, and a note if that changed any. `stem` is each file's name without its type.

    Both names of a duplicate get one `stem`, so that the image is recognised in Messidor-2 under either.
    """
    ids, own = rows["stem"].str[:ID_LENGTH], rows["domain"] == "Messidor-1"
    grades = ids.map(GRADES).where(own).fillna(rows["label"])
    kept_ids = ids.map(DUPLICATES)
    repeated = own & kept_ids.isin(ids[own])
    regraded = grades != rows["label"]
    note = (
        f"Messidor-1's errata are applied: {regraded.sum()} grade(s) are corrected, and {repeated.sum()} duplicate(s) "
        "left out. data.errata=False keeps the files as they are."
    )
    rows = rows.assign(label=grades, stem=kept_ids.fillna(ids) + rows["stem"].str[ID_LENGTH:])
    return rows[~repeated], [note] if regraded.any() or repeated.any() else []
