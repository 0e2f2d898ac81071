-- The tables that users see. A constraint's name is its error message. The node
-- checks rows in Go and writes these tables with constraints and triggers off.

CREATE TABLE sandboxes (
  id TEXT PRIMARY KEY CONSTRAINT "id: must be 1 to 57 of a-z, 0-9 and inner hyphens"
    CHECK (length(id) BETWEEN 1 AND 57 AND id NOT GLOB '*[^a-z0-9-]*' AND id = trim(id, '-')),
  worker TEXT CONSTRAINT "worker: must be a node's name"
    CHECK (length(worker) BETWEEN 1 AND 63 AND worker NOT GLOB '*[^A-Za-z0-9._-]*'),
  target TEXT CONSTRAINT "target: must be an IP address, with no port and no zone" CHECK (
    (target NOT GLOB '*:*' OR
      target NOT GLOB '*[^0-9A-Fa-f:.]*' AND target NOT GLOB '*:::*' AND target NOT GLOB '*::*::*'
      AND target NOT GLOB '*[^:.][^:.][^:.][^:.][^:.]*' AND target NOT GLOB ':[^:]*' AND target NOT GLOB '*[^:]:'
      AND length(target) - length(replace(target, ':', '')) + (target GLOB '*.*')
        BETWEEN iif(target GLOB '*::*', 2, 7) AND 7 + (target GLOB '::*' OR target GLOB '*::'))
    -- Four octets: the whole of an IPv4 address, or the end of an IPv6 one.
    AND (target GLOB '*:*' AND target NOT GLOB '*.*' OR
      ':' || rtrim(target, '0123456789.') GLOB '*:' AND target NOT GLOB '*.*:*' AND length(target) - length(replace(target, '.', '')) = 3
      AND ':' || target || '.' NOT GLOB '*[:.].*' AND ':' || target || '.' NOT GLOB '*[:.]0[0-9].*'
      AND target || '.' NOT GLOB '*[0-9][0-9][0-9][0-9].*' AND target || '.' NOT GLOB '*[03-9][0-9][0-9].*'
      AND target || '.' NOT GLOB '*2[6-9][0-9].*' AND target || '.' NOT GLOB '*25[6-9].*')),
  state TEXT NOT NULL DEFAULT 'running' CONSTRAINT "state: must be running or paused" CHECK (state IN ('running', 'paused')),
  generation INTEGER NOT NULL DEFAULT 1 CONSTRAINT "generation: must be from 1 to 4503599627370496" CHECK (generation BETWEEN 1 AND 4503599627370496),
  ports TEXT NOT NULL DEFAULT '[]' CONSTRAINT "ports: must be a JSON array of at most 16 KiB"
    CHECK (length(CAST(ports AS BLOB)) <= 16384 AND iif(json_valid(ports), json_type(ports) = 'array', 0)),
  all_ports INTEGER NOT NULL DEFAULT 0 CONSTRAINT "all_ports: must be 0 or 1" CHECK (all_ports IN (0, 1)),
  access TEXT NOT NULL DEFAULT 'private' CONSTRAINT "access: must be private or public" CHECK (access IN ('private', 'public')),
  token_sha256 TEXT CONSTRAINT "token_sha256: must be 64 lower-case hex digits"
    CHECK (length(token_sha256) = 64 AND token_sha256 NOT GLOB '*[^0-9a-f]*'),
  ssh_keys TEXT NOT NULL DEFAULT '[]' CONSTRAINT "ssh_keys: must be a JSON array of at most 16 KiB"
    CHECK (length(CAST(ssh_keys AS BLOB)) <= 16384 AND iif(json_valid(ssh_keys), json_type(ssh_keys) = 'array', 0)),
  domain TEXT CONSTRAINT "domain: must be a DNS name in lower case, with no port and no final dot"
    CHECK (length(domain) <= 253 AND domain NOT GLOB '*[^a-z0-9.-]*' AND '.' || domain || '.' NOT GLOB '*.[.-]*' AND domain || '.' NOT GLOB '*-.*'),
  app TEXT CONSTRAINT "app: must be 1 to 57 of a-z, 0-9 and inner hyphens"
    CHECK (length(app) BETWEEN 1 AND 57 AND app NOT GLOB '*[^a-z0-9-]*' AND app = trim(app, '-')),
  idle_timeout INTEGER NOT NULL DEFAULT 0 CONSTRAINT "idle_timeout: must be from 0 to 1000000000" CHECK (idle_timeout BETWEEN 0 AND 1000000000),
  wake INTEGER NOT NULL DEFAULT 0 CONSTRAINT "wake: must be 0 or 1" CHECK (wake IN (0, 1)),
  max_connections INTEGER NOT NULL DEFAULT 0 CONSTRAINT "max_connections: must be from 0 to 1000000000" CHECK (max_connections BETWEEN 0 AND 1000000000),
  labels TEXT NOT NULL DEFAULT '{}' CONSTRAINT "labels: must be a JSON object of at most 16 KiB"
    CHECK (length(CAST(labels AS BLOB)) <= 16384 AND iif(json_valid(labels), json_type(labels) = 'object', 0)),
  CONSTRAINT "worker: is required unless the sandbox is paused" CHECK (worker IS NOT NULL OR state = 'paused'),
  CONSTRAINT "target: is required unless the sandbox is paused" CHECK (target IS NOT NULL OR state = 'paused')
) STRICT, WITHOUT ROWID;

CREATE TABLE domains (
  name TEXT PRIMARY KEY CONSTRAINT "name: must be a DNS name in lower case, with no port and no final dot"
    CHECK (length(name) <= 253 AND name NOT GLOB '*[^a-z0-9.-]*' AND '.' || name || '.' NOT GLOB '*.[.-]*' AND name || '.' NOT GLOB '*-.*'),
  dialect TEXT NOT NULL DEFAULT 'native' CONSTRAINT "dialect: must be native, e2b, daytona, tensorlake or fly"
    CHECK (dialect IN ('native', 'e2b', 'daytona', 'tensorlake', 'fly')),
  origins TEXT NOT NULL DEFAULT '[]' CONSTRAINT "origins: must be a JSON array of at most 16 KiB"
    CHECK (length(CAST(origins AS BLOB)) <= 16384 AND iif(json_valid(origins), json_type(origins) = 'array', 0))
) STRICT, WITHOUT ROWID;

CREATE TABLE hosts (
  name TEXT PRIMARY KEY CONSTRAINT "name: must be a DNS name in lower case, with no port and no final dot"
    CHECK (length(name) <= 253 AND name NOT GLOB '*[^a-z0-9.-]*' AND '.' || name || '.' NOT GLOB '*.[.-]*' AND name || '.' NOT GLOB '*-.*'),
  sandbox TEXT CONSTRAINT "sandbox: must be 1 to 57 of a-z, 0-9 and inner hyphens"
    CHECK (length(sandbox) BETWEEN 1 AND 57 AND sandbox NOT GLOB '*[^a-z0-9-]*' AND sandbox = trim(sandbox, '-')),
  app TEXT CONSTRAINT "app: must be 1 to 57 of a-z, 0-9 and inner hyphens"
    CHECK (length(app) BETWEEN 1 AND 57 AND app NOT GLOB '*[^a-z0-9-]*' AND app = trim(app, '-')),
  port INTEGER NOT NULL CONSTRAINT "port: must be from 1 to 65535" CHECK (port BETWEEN 1 AND 65535),
  CONSTRAINT "sandbox: exactly one of sandbox and app must be set" CHECK ((sandbox IS NULL) <> (app IS NULL))
) STRICT, WITHOUT ROWID;

CREATE TABLE links (
  token_sha256 TEXT PRIMARY KEY CONSTRAINT "token_sha256: must be 64 lower-case hex digits"
    CHECK (length(token_sha256) = 64 AND token_sha256 NOT GLOB '*[^0-9a-f]*'),
  sandbox TEXT NOT NULL CONSTRAINT "sandbox: must be 1 to 57 of a-z, 0-9 and inner hyphens"
    CHECK (length(sandbox) BETWEEN 1 AND 57 AND sandbox NOT GLOB '*[^a-z0-9-]*' AND sandbox = trim(sandbox, '-')),
  port INTEGER NOT NULL CONSTRAINT "port: must be from 1 to 65535" CHECK (port BETWEEN 1 AND 65535),
  expires INTEGER NOT NULL CONSTRAINT "expires: must be a time in Unix milliseconds" CHECK (expires BETWEEN 1 AND 253402300799999)
) STRICT, WITHOUT ROWID;
CREATE INDEX _links_by_sandbox ON links (sandbox);

CREATE TABLE nodes (
  name       TEXT PRIMARY KEY,
  region     TEXT NOT NULL,
  roles      TEXT NOT NULL,
  read_only  INTEGER NOT NULL,
  draining   INTEGER NOT NULL,
  address    TEXT,
  https_port INTEGER,
  version    TEXT NOT NULL
) WITHOUT ROWID;

CREATE VIEW routes (sandbox, port, url, worker, region, access, state) AS
SELECT s.id, iif(p.type = 'object', json_extract(p.value, '$.port'), p.value) AS number,
  'https://' || iif(d.dialect = 'fly' AND p.key = (
      SELECT min(key) FROM json_each(s.ports) WHERE iif(type = 'object', json_extract(value, '$.port'), 0) <> '*'
    ), '', iif(p.type = 'object', json_extract(p.value, '$.port'), p.value) || '-')
    || s.id || '.' || d.name || (SELECT url_port FROM _meta),
  s.worker, (SELECT region FROM nodes WHERE name = s.worker),
  coalesce(iif(p.type = 'object', json_extract(p.value, '$.access'), NULL), s.access), s.state
FROM sandboxes s JOIN json_each(s.ports) p
LEFT JOIN domains d ON d.name = coalesce(s.domain, (SELECT first_domain FROM _meta))
WHERE number <> '*';
