package httpproxy

import (
	"fmt"
	"html"

	"github.com/sandmesh/sandmesh/edge/internal/gate"
)

// pageLayout takes the heading, the advice, the code, the request's id and the edge's name.
const pageLayout = `<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>%[1]s</title>
<body style="font: 1rem/1.5 system-ui, sans-serif; max-width: 36rem; margin: 20vh auto; padding: 0 1rem">
<h1>%[1]s</h1>
<p>%[2]s</p>
<p><small><code>%[3]s</code>, request <code>%[4]s</code> at %[5]s</small></p>
</html>
`

// errorPage is for a visitor, who can do little about the cause. The code and the request's id let an operator find that.
func errorPage(err *gate.Error, requestID, edge string) []byte {
	heading, advice := wordsFor(err.Code)
	return fmt.Appendf(nil, pageLayout, heading, advice, err.Code, html.EscapeString(requestID), html.EscapeString(edge))
}

func wordsFor(code gate.Code) (heading, advice string) {
	switch code {
	case gate.TokenRequired:
		return "This page is private", "Open it by the link that you were given, or ask its owner for one."
	case gate.TokenInvalid:
		return "Your link does not open this page", "It may have been withdrawn. Ask the owner for a new one."
	case gate.LinkExpired:
		return "Your link has expired", "Ask the owner for a new one."
	case gate.BadHost, gate.UnknownSandbox, gate.PortNotPublished, gate.PathReserved:
		return "There is nothing at this address", "Check its spelling. If it is right, the page has been taken down."
	case gate.BadRequest, gate.RequestTimeout:
		return "Your request did not arrive whole", "Check your connection, and try again."
	case gate.Paused:
		return "This app is paused", "Its owner can resume it."
	case gate.WakeTimeout:
		return "This app is taking long to wake up", "Try again in a moment."
	case gate.AddressNotAllowed:
		return "This page is closed to your network", "Connect from one that its owner has allowed."
	case gate.TooManyConnections, gate.RateLimited:
		return "This app is busy", "Try again in a moment."
	case gate.PortClosed:
		return "This app is not running", "It may still be starting. Try again in a moment."
	case gate.AppFailed:
		return "This app did not answer properly", "Try again. If that does not help, tell its owner."
	}
	return "This app cannot be reached right now", "Try again in a moment. If that does not help, tell its owner."
}
