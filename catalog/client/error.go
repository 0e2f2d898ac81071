package client

import (
	"encoding/json"
	"errors"
	"io"
	"net/http"
)

// ErrNoAnswer wraps a failure to reach the node or to hear from it. A write
// that fails with it may or may not have happened.
var ErrNoAnswer = errors.New("no answer from the node")

// The codes of an [Error], each with its HTTP status.
const (
	CodeInvalid            = "invalid"             // 400: Field names the culprit
	CodeBadSQL             = "bad_sql"             // 400
	CodeTimeLimit          = "time_limit"          // 400: the SQL ran too long
	CodeUnauthorized       = "unauthorized"        // 401: no API key, or a wrong one
	CodeReadOnly           = "read_only"           // 403: the node or the API key may not write
	CodeForbidden          = "forbidden"           // 403: needs another role, or the socket
	CodeQuotaExceeded      = "quota_exceeded"      // 403: the project has its max_sandboxes
	CodeNotFound           = "not_found"           // 404
	CodeMethodNotAllowed   = "method_not_allowed"  // 405
	CodeConflict           = "conflict"            // 409: a lowered generation, or a name in use
	CodeUpgradeRequired    = "upgrade_required"    // 409: the message names the nodes that must be upgraded first
	CodeCursorGone         = "cursor_gone"         // 410: list again
	CodePreconditionFailed = "precondition_failed" // 412
	CodeTooLarge           = "too_large"           // 413
	CodeUnknownWorker      = "unknown_worker"      // 422: stored, but no worker has that name
	CodeTargetNotAllowed   = "target_not_allowed"  // 422: stored, but its worker may not dial the target
	CodeTargetTaken        = "target_taken"        // 422: stored, but another sandbox has the target
	CodeInternal           = "internal"            // 500
	CodeNotReady           = "not_ready"           // 503: the node has not finished its first sync
	CodeBusy               = "busy"                // 503: try again
	CodeLocked             = "locked"              // 503: another program holds the catalog's write lock
	CodeCutOff             = "cut_off"             // 503: the node lacks the sandbox, and cannot ask whether it exists
	CodeNoWriter           = "no_writer"           // 503: a confined worker reaches no writer
	CodeOutcomeUnknown     = "outcome_unknown"     // 504: a confined worker's writer fell silent
	CodeDiskFull           = "disk_full"           // 507
)

// An Error is a refusal by the node. Nothing was changed, unless the status is 422, or the code is
// [CodeInternal], [CodeOutcomeUnknown], or [CodeBusy] from a node that is stopping.
type Error struct {
	Status  int    `json:"-"`
	Code    string `json:"code"`
	Message string `json:"message"`
	Field   string `json:"field,omitempty"`

	// Row is a sandbox that a write with [Wait] has stored, but that cannot be served.
	Row *Written `json:"row,omitempty"`
}

func (e *Error) Error() string { return e.Message }

// HasCode reports whether err is an [*Error] with that code.
func HasCode(err error, code string) bool {
	var refusal *Error
	return errors.As(err, &refusal) && refusal.Code == code
}

func readError(resp *http.Response) *Error {
	var body struct{ Error Error }
	err := json.NewDecoder(io.LimitReader(resp.Body, maxErrorBody)).Decode(&body)
	if err != nil || body.Error.Code == "" {
		body.Error = Error{Code: CodeInternal, Message: "the answer " + resp.Status + " is not from a sandmesh API: check the address"}
	}
	body.Error.Status = resp.StatusCode
	return &body.Error
}
