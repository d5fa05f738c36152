package driver

import (
	"errors"
	"strings"
)

var errNoDHCPDaemon = errors.New("the DHCP daemon is down")

// stockTexts are the failures that stock plugins tell apart only in words.
var stockTexts = map[error]string{
	ErrPoolFull:     "no IP addresses available",
	ErrNotAvailable: "requested",
	errNoDHCPDaemon: "error dialing DHCP daemon",
}

// stockError is a plugin's error, which errors.Is can match against stockTexts.
type stockError struct{ error }

func (e stockError) Unwrap() error { return e.error }

func (e stockError) Is(target error) bool {
	for known, text := range stockTexts {
		if target == known {
			return strings.Contains(e.Error(), text)
		}
	}
	return false
}

func classify(err error) error {
	if err == nil {
		return nil
	}
	return stockError{err}
}
