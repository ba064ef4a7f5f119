BEGIN;

CREATE TABLE distrib_schema (
    version_num VARCHAR(32) NOT NULL,
    CONSTRAINT distrib_schema_pkc PRIMARY KEY (version_num)
);

-- Running upgrade  -> 1

CREATE TABLE distrib_messages (
    register TEXT COLLATE "C" NOT NULL,
    topic TEXT COLLATE "C" NOT NULL,
    key TEXT COLLATE "C" NOT NULL,
    version BIGINT DEFAULT 0 NOT NULL,
    kill SMALLINT DEFAULT 0 NOT NULL,
    ready_at BIGINT DEFAULT 0 NOT NULL,
    expires_at BIGINT DEFAULT 4611686018427387904 NOT NULL,
    touched_at BIGINT DEFAULT 0 NOT NULL,
    purge_at BIGINT,
    owner TEXT COLLATE "C",
    attempts INTEGER DEFAULT 0 NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (register, topic, key)
);

CREATE INDEX distrib_messages_purge ON distrib_messages (purge_at, register) WHERE purge_at IS NOT NULL;

INSERT INTO distrib_schema (version_num) VALUES ('1') RETURNING distrib_schema.version_num;

COMMIT;
