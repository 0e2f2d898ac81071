// @ts-check
// The node's answers, as far as the page reads them. The Go types of the same names explain the fields.

/**
 * @typedef {{name: string, region: string, roles: string[], status: string, self: boolean, draining: boolean, serving: boolean,
 *   rtt_ms: number, lag: number, lag_age_ms?: number}} Member
 * @typedef {{name: string, ready: boolean, path?: string, detail?: string}} Service
 * @typedef {{name: string, region: string, version: string, services: Service[], members: number, live_members: number, warnings?: string[]}} Status
 * @typedef {{status: Status, nodes: Member[] | null, sandboxes: number}} Overview
 *
 * @typedef {{port: number, protocol: string, access: string, url: string}} Port
 * @typedef {{id: string, project: string, app: string, state: string, problem: string, worker: string, target: string, ports: Port[],
 *   allow_from: string[], egress: string, labels: string[], bytes_in: number, bytes_out: number, egress_in: number, egress_out: number,
 *   last_active: number}} Sandbox
 * @typedef {{sandboxes: Sandbox[], next: string, matches: number, now: number}} SandboxPage
 *
 * @typedef {{sandbox: string, port: number, status: number, error: string, hop: string, count: number, ago_ms: number,
 *   recovered: boolean, edges: string[]}} Tally
 * @typedef {{tallies: Tally[], reasons: Record<string, string>}} Failures
 *
 * @typedef {{time: string, node: string, kind: string, request_id?: string, trace_id?: string, client?: string, user?: string, link?: string,
 *   protocol?: string, method?: string, path?: string, project?: string, app?: string, sandbox?: string, worker?: string,
 *   host?: string, address?: string, port?: number, verdict?: string, rule?: string, status?: number, error?: string, hop?: string, message?: string,
 *   bytes_in?: number, bytes_out?: number, retries?: number, wake_ms?: number, first_byte_ms?: number, duration_ms: number}} LogEntry
 * @typedef {{entries: LogEntry[], more?: boolean, reasons?: Record<string, string>}} Logs
 */
export {};
