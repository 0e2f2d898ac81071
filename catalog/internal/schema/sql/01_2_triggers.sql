-- Triggers log what SQL writes, and refuse what a CHECK cannot see. They run for
-- users only, never for a row that another node sent.

-- A CHECK may hold no subquery. So a sandbox's JSON entries and its spelling are
-- checked by inserting into this view, from both of the table's triggers.
CREATE VIEW _check_sandbox (ports, ssh_keys, domain, id, app) AS SELECT NULL, NULL, NULL, NULL, NULL WHERE 0;
CREATE TRIGGER _check_sandbox_entries INSTEAD OF INSERT ON _check_sandbox BEGIN
  SELECT RAISE(ABORT, 'ports: each entry must be a number from 1 to 65535, or an object with a port')
  FROM json_each(new.ports) WHERE NOT CASE type
    WHEN 'integer' THEN atom BETWEEN 1 AND 65535
    WHEN 'object' THEN json_extract(value, '$.port') IS NOT NULL AND (json_extract(value, '$.port') <> '*' OR json_type(value, '$.target_port') IS NULL)
    ELSE 0 END;
  SELECT RAISE(ABORT, 'ports: an entry has an unknown option or a bad value')
  FROM json_each(new.ports) e, json_each(iif(e.type = 'object', e.value, '{}')) o WHERE NOT coalesce(CASE
    WHEN o.key = 'port' AND o.atom = '*' THEN 1
    WHEN o.key IN ('port', 'target_port') THEN o.type = 'integer' AND o.atom BETWEEN 1 AND 65535
    WHEN o.key = 'access' THEN o.atom IN ('private', 'public')
    WHEN o.key = 'protocol' THEN o.atom IN ('http', 'h2c', 'https', 'tcp', 'ssh')
    WHEN o.key IN ('host', 'user') THEN o.type = 'text' AND length(o.atom) BETWEEN 1 AND 255 AND o.atom NOT GLOB '*[^!-~]*'
    WHEN o.key IN ('wake', 'keeps_awake') THEN o.type <> 'real' AND o.atom IN (0, 1)
    END, 0);
  SELECT RAISE(ABORT, 'ports: must list at most 256 ports, and none twice')
  WHERE json_array_length(new.ports) > 1 AND json_array_length(new.ports) >
    (SELECT min(256, count(DISTINCT iif(type = 'object', json_extract(value, '$.port'), value))) FROM json_each(new.ports));
  SELECT RAISE(ABORT, 'ssh_keys: must be a JSON array of strings, one line each')
  FROM json_each(new.ssh_keys) WHERE type <> 'text' OR atom = '' OR atom GLOB '*[' || char(10, 13) || ']*';
  SELECT CASE
    WHEN dialect = 'e2b' AND new.id GLOB '*-*' THEN RAISE(ABORT, 'id: the e2b dialect cannot spell a hyphen')
    WHEN dialect = 'e2b' AND new.app GLOB '*-*' THEN RAISE(ABORT, 'app: the e2b dialect cannot spell a hyphen')
    WHEN dialect = 'tensorlake' AND new.id + 0 BETWEEN 1 AND 65535 AND new.id GLOB (new.id + 0) || '-*'
      THEN RAISE(ABORT, 'id: the tensorlake dialect would read its start as a port')
    WHEN dialect = 'tensorlake' AND new.app + 0 BETWEEN 1 AND 65535 AND new.app GLOB (new.app + 0) || '-*'
      THEN RAISE(ABORT, 'app: the tensorlake dialect would read its start as a port')
  END FROM domains WHERE name = coalesce(new.domain, (SELECT first_domain FROM _meta));
END;

CREATE TRIGGER _sandboxes_insert AFTER INSERT ON sandboxes BEGIN
  INSERT INTO _check_sandbox VALUES (new.ports, new.ssh_keys, new.domain, new.id, new.app);
  INSERT INTO _log VALUES (1, new.id, 0);
END;
CREATE TRIGGER _sandboxes_update AFTER UPDATE ON sandboxes BEGIN
  SELECT RAISE(ABORT, 'generation: may be raised, but never lowered') WHERE new.generation < old.generation AND new.id = old.id;
  INSERT INTO _check_sandbox VALUES (new.ports, new.ssh_keys, new.domain,
    iif(new.id = old.id AND new.domain IS old.domain, NULL, new.id),
    iif(new.app IS old.app AND new.domain IS old.domain, NULL, new.app));
  DELETE FROM links WHERE sandbox = old.id AND old.id <> new.id;
  INSERT INTO _log SELECT 1, old.id, 1 WHERE old.id <> new.id;
  INSERT INTO _log VALUES (1, new.id, 0);
END;
CREATE TRIGGER _sandboxes_delete AFTER DELETE ON sandboxes BEGIN
  DELETE FROM links WHERE sandbox = old.id;
  INSERT INTO _log VALUES (1, old.id, 1);
END;

CREATE TRIGGER _domains_insert AFTER INSERT ON domains BEGIN
  SELECT RAISE(ABORT, 'origins: must hold sites such as https://app.example.com, with no path or wildcard')
  FROM json_each(new.origins) WHERE type <> 'text' OR atom NOT GLOB '[a-z]*://?*' OR atom GLOB '*://*[/*?#@ ]*';
  INSERT INTO _log VALUES (2, new.name, 0);
END;
CREATE TRIGGER _domains_update AFTER UPDATE ON domains BEGIN
  SELECT RAISE(ABORT, 'origins: must hold sites such as https://app.example.com, with no path or wildcard')
  FROM json_each(new.origins) WHERE type <> 'text' OR atom NOT GLOB '[a-z]*://?*' OR atom GLOB '*://*[/*?#@ ]*';
  INSERT INTO _log SELECT 2, old.name, 1 WHERE old.name <> new.name;
  INSERT INTO _log VALUES (2, new.name, 0);
END;
CREATE TRIGGER _domains_delete AFTER DELETE ON domains BEGIN
  INSERT INTO _log VALUES (2, old.name, 1);
END;

CREATE TRIGGER _hosts_insert AFTER INSERT ON hosts BEGIN
  INSERT INTO _log VALUES (3, new.name, 0);
END;
CREATE TRIGGER _hosts_update AFTER UPDATE ON hosts BEGIN
  INSERT INTO _log SELECT 3, old.name, 1 WHERE old.name <> new.name;
  INSERT INTO _log VALUES (3, new.name, 0);
END;
CREATE TRIGGER _hosts_delete AFTER DELETE ON hosts BEGIN
  INSERT INTO _log VALUES (3, old.name, 1);
END;

CREATE TRIGGER _links_insert AFTER INSERT ON links BEGIN
  SELECT RAISE(ABORT, 'sandbox: no such sandbox') WHERE new.sandbox NOT IN (SELECT id FROM sandboxes);
  INSERT INTO _log VALUES (4, new.token_sha256, 0);
END;
CREATE TRIGGER _links_update AFTER UPDATE ON links BEGIN
  SELECT RAISE(ABORT, 'sandbox: no such sandbox') WHERE new.sandbox NOT IN (SELECT id FROM sandboxes);
  INSERT INTO _log SELECT 4, old.token_sha256, 1 WHERE old.token_sha256 <> new.token_sha256;
  INSERT INTO _log VALUES (4, new.token_sha256, 0);
END;
CREATE TRIGGER _links_delete AFTER DELETE ON links BEGIN
  INSERT INTO _log VALUES (4, old.token_sha256, 1);
END;

CREATE TRIGGER _nodes_insert BEFORE INSERT ON nodes BEGIN SELECT RAISE(ABORT, 'nodes is read-only'); END;
CREATE TRIGGER _nodes_update BEFORE UPDATE ON nodes BEGIN SELECT RAISE(ABORT, 'nodes is read-only'); END;
CREATE TRIGGER _nodes_delete BEFORE DELETE ON nodes BEGIN SELECT RAISE(ABORT, 'nodes is read-only'); END;
