package main

import (
	"fmt"
	"os"
	"time"

	"golang.org/x/term"
)

// logInterval is how often progress is printed where a line cannot be redrawn.
const logInterval = 10 * time.Second

// A progressLine shows on stderr how far a long run is.
type progressLine struct {
	terminal    bool
	start, last time.Time
}

func newProgressLine() *progressLine {
	return &progressLine{terminal: term.IsTerminal(int(os.Stderr.Fd())), start: time.Now(), last: time.Now()}
}

func (p *progressLine) show(text string) {
	text = fmt.Sprintf("[%v] %s", time.Since(p.start).Round(time.Second), text)
	if p.terminal {
		fmt.Fprintf(os.Stderr, "\r\x1b[K%s", text)
	} else if time.Since(p.last) >= logInterval {
		p.last = time.Now()
		fmt.Fprintln(os.Stderr, text)
	}
}

func (p *progressLine) clear() {
	if p.terminal {
		fmt.Fprint(os.Stderr, "\r\x1b[K")
	}
}
