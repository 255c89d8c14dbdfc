"""The SQL statements that upgrade a study's database from each format version to the next."""

MIGRATIONS: dict[int, tuple[str, ...]] = {
    # Trials get a kind. Fits of trial -1 were the defaults', and of -2 an unfinished refinement's.
    1: (
        "ALTER TABLE trials RENAME TO old_trials",
        "ALTER TABLE fits RENAME TO old_fits",
        """CREATE TABLE trials (
        number INTEGER UNIQUE, state TEXT NOT NULL, params TEXT NOT NULL, point TEXT, score REAL,
        error TEXT, parent INTEGER, details TEXT NOT NULL, ended REAL, kind TEXT NOT NULL)""",
        """CREATE TABLE fits (
        trial INTEGER, split INTEGER NOT NULL, n_rows INTEGER, worker TEXT NOT NULL,
        started REAL NOT NULL, seconds REAL NOT NULL, details TEXT NOT NULL, kind TEXT NOT NULL)""",
        "CREATE TABLE predictions (trial INTEGER UNIQUE, score REAL NOT NULL, npz BLOB NOT NULL)",
        """INSERT INTO trials
        SELECT *, iif(parent IS NULL, 'search', 'refinement') FROM old_trials""",
        """INSERT INTO fits
        SELECT iif(trial < 0, NULL, trial), split, n_rows, worker, started, seconds, details,
            CASE trial WHEN -1 THEN 'defaults' WHEN -2 THEN 'refinement'
            ELSE (SELECT kind FROM trials WHERE number = trial) END
        FROM old_fits ORDER BY rowid""",
        "DROP TABLE old_trials",
        "DROP TABLE old_fits",
        """UPDATE facts SET value = json_set(
            value, '$.winner_kind',
            (SELECT kind FROM trials WHERE number = json_extract(value, '$.winner'))
        ) WHERE name = 'ending'""",
        """UPDATE facts SET value = json_set(
            value, '$.fitted_on', 'all', '$.defaults_won', json('false')
        ) WHERE name = 'result'""",
    ),
    # Scores can be at a tuned decision, or of a transformed target. The tables are the same.
    2: (),
}
