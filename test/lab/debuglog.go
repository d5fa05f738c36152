package lab

import (
	"errors"
	"io/fs"
	"os"
	"strings"
)

// DebugLog is where tests have calls log, and DebugKeys are the members of our entry that say so.
const (
	DebugLog  = "/run/lab/debug.log"
	DebugKeys = `"logLevel": "debug", "logFile": "` + DebugLog + `"`
)

// The fast path and the full comparison leave the same host, so only these lines tell them apart.
// A test that expects none of some line must also see it appear, or a rewording would blind it.
const (
	fastPathLine       = "writing only the difference"
	fullComparisonLine = "comparing everything"
	mendedLine         = "msg=mended"
)

// Transactions is what a log at the level debug says of the changes to a host.
type Transactions struct {
	// Fast counts those that took the fast path, and Full those that compared everything.
	Fast, Full int
	// Mended counts the differences that the full comparisons found.
	Mended int
}

// TransactionsIn reads the text of a log.
func TransactionsIn(log string) Transactions {
	return Transactions{
		Fast:   strings.Count(log, fastPathLine),
		Full:   strings.Count(log, fullComparisonLine),
		Mended: strings.Count(log, mendedLine),
	}
}

// OnlyFast reports whether there were some, and all took the fast path.
func (t Transactions) OnlyFast() bool { return t.Fast > 0 && t.Full == 0 }

// TransactionsOf returns those that are logged in DebugLog while work runs.
func (h *Host) TransactionsOf(work func()) Transactions {
	h.T.Helper()
	earlier := len(h.debugLog())
	work()
	return TransactionsIn(h.debugLog()[earlier:])
}

func (h *Host) debugLog() string {
	h.T.Helper()
	text, err := os.ReadFile(DebugLog)
	if !errors.Is(err, fs.ErrNotExist) {
		h.Must(err)
	}
	return string(text)
}

// TakesFastPath fails the test unless work takes the fast path, and no other.
func (h *Host) TakesFastPath(what string, work func()) {
	h.T.Helper()
	if logged := h.TransactionsOf(work); !logged.OnlyFast() {
		h.T.Errorf("%s: got the transactions %+v, want only the fast path", what, logged)
	}
}

// ComparesEverything fails the test unless work includes a full comparison.
func (h *Host) ComparesEverything(what string, work func()) {
	h.T.Helper()
	if logged := h.TransactionsOf(work); logged.Full == 0 {
		h.T.Errorf("%s: got the transactions %+v, want a full comparison", what, logged)
	}
}
