package api

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/catalog/vault"
)

var statusOf = map[string]int{
	client.CodeInvalid:            http.StatusBadRequest,
	client.CodeBadSQL:             http.StatusBadRequest,
	client.CodeTimeLimit:          http.StatusBadRequest,
	client.CodeUnauthorized:       http.StatusUnauthorized,
	client.CodeReadOnly:           http.StatusForbidden,
	client.CodeForbidden:          http.StatusForbidden,
	client.CodeQuotaExceeded:      http.StatusForbidden,
	client.CodeNotFound:           http.StatusNotFound,
	client.CodeMethodNotAllowed:   http.StatusMethodNotAllowed,
	client.CodeConflict:           http.StatusConflict,
	client.CodeUpgradeRequired:    http.StatusConflict,
	client.CodeCursorGone:         http.StatusGone,
	client.CodePreconditionFailed: http.StatusPreconditionFailed,
	client.CodeTooLarge:           http.StatusRequestEntityTooLarge,
	client.CodeUnknownWorker:      http.StatusUnprocessableEntity,
	client.CodeTargetNotAllowed:   http.StatusUnprocessableEntity,
	client.CodeTargetTaken:        http.StatusUnprocessableEntity,
	client.CodeInternal:           http.StatusInternalServerError,
	client.CodeNotReady:           http.StatusServiceUnavailable,
	client.CodeBusy:               http.StatusServiceUnavailable,
	client.CodeLocked:             http.StatusServiceUnavailable,
	client.CodeCutOff:             http.StatusServiceUnavailable,
	client.CodeNoWriter:           http.StatusServiceUnavailable,
	client.CodeOutcomeUnknown:     http.StatusGatewayTimeout,
	client.CodeDiskFull:           http.StatusInsufficientStorage,
}

var catalogCodes = []struct {
	err  error
	code string
}{
	{catalog.ErrNotFound, client.CodeNotFound},
	{catalog.ErrGenerationLowered, client.CodeConflict},
	{catalog.ErrQuota, client.CodeQuotaExceeded},
	{catalog.ErrNoUsage, client.CodeConflict},
	{catalog.ErrReadOnly, client.CodeReadOnly},
	{catalog.ErrNotReady, client.CodeNotReady},
	{vault.ErrNoKey, client.CodeNotReady},
	{catalog.ErrLocked, client.CodeLocked},
	{catalog.ErrBusy, client.CodeBusy},
	{catalog.ErrDiskFull, client.CodeDiskFull},
	{catalog.ErrTooLarge, client.CodeTooLarge},
	{catalog.ErrTimeLimit, client.CodeTimeLimit},
	{catalog.ErrCursor, client.CodeCursorGone},
}

func refuse(code, format string, args ...any) *client.Error {
	return &client.Error{Code: code, Message: fmt.Sprintf(format, args...)}
}

// invalid blames a field of the body, a query parameter or a header.
func invalid(field, format string, args ...any) *client.Error {
	return &client.Error{Code: client.CodeInvalid, Field: field, Message: field + ": " + fmt.Sprintf(format, args...)}
}

// named says which row was missing, if that is the error.
func named(err error, kind, key string) error {
	if errors.Is(err, catalog.ErrNotFound) {
		return refuse(client.CodeNotFound, "no %s %q on this node: list them to see what there is", kind, key)
	}
	return err
}

// Refusal gives any error its code.
func Refusal(err error) *client.Error {
	if refusal, ok := errors.AsType[*client.Error](err); ok {
		return refusal
	}
	refusal := &client.Error{Code: client.CodeInternal, Message: err.Error()}
	if bad, ok := errors.AsType[*catalog.FieldError](err); ok {
		refusal.Code, refusal.Field = client.CodeInvalid, bad.Field
	} else if taken, ok := errors.AsType[*catalog.ConflictError](err); ok {
		refusal.Code, refusal.Field = client.CodeConflict, taken.Field
	} else if _, ok := errors.AsType[*catalog.SQLError](err); ok {
		refusal.Code = client.CodeBadSQL
	} else if _, ok := errors.AsType[*catalog.LevelError](err); ok {
		refusal.Code = client.CodeUpgradeRequired
	} else if errors.Is(err, context.Canceled) || errors.Is(err, catalog.ErrClosed) {
		return refuse(client.CodeBusy, "the node is stopping: try again")
	}
	for _, known := range catalogCodes {
		if errors.Is(err, known.err) {
			refusal.Code = known.code
			break
		}
	}
	return refusal
}

// WriteError answers with a [*client.Error], or with the code of one of the catalog's errors.
func WriteError(w http.ResponseWriter, err error) {
	refusal := Refusal(err)
	status := cmp.Or(refusal.Status, statusOf[refusal.Code], http.StatusInternalServerError)
	if status == http.StatusServiceUnavailable {
		w.Header().Set("Retry-After", "1")
	}
	WriteJSON(w, status, map[string]*client.Error{"error": refusal})
}
