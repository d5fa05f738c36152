package ledger

import (
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/files"
)

// FlowMarker is a note that an address may still have tracked flows of a container that is
// leaving it. A teardown writes the note before it frees the address, and whoever deletes the
// flows removes the note: the teardown, its helper process, or the ADD of the next owner.
//
// That ADD returns only when the note is gone. So as long as the note exists, no flow of the
// address is the next owner's. The note is an empty file, and is its own lock.
type FlowMarker struct {
	Addr netip.Addr
	// Tag is that of the leaving attachment. An address may be left twice in a moment.
	Tag string
}

const vacatedSeparator = "@"

func (s Store) vacatedPath(v FlowMarker) string {
	return filepath.Join(s.backlogDir(), v.Addr.String()+vacatedSeparator+v.Tag)
}

// PutFlowMarker writes a note. It needs no lock.
func (s Store) PutFlowMarker(v FlowMarker) error {
	if err := s.createBacklogDir(); err != nil {
		return err
	}
	return s.IOError(files.WriteRaw(s.vacatedPath(v), unix.O_CREAT, nil))
}

// FlowMarkersOn returns the notes on any of the addresses.
func (s Store) FlowMarkersOn(addrs []netip.Addr) (notes []FlowMarker) {
	files, _ := files.Names(s.backlogDir()) // without the directory there is none
	for _, file := range files {
		text, tag, _ := strings.Cut(file, vacatedSeparator)
		addr, err := netip.ParseAddr(text)
		if err == nil && slices.Contains(addrs, addr) {
			notes = append(notes, FlowMarker{addr, tag})
		}
	}
	return notes
}

// HoldFlowMarkers passes to f those of the notes that still exist, and keeps RemoveVacated from
// returning for them meanwhile. A next owner's ADD may wait for f, so that must be brief.
func (s Store) HoldFlowMarkers(notes []FlowMarker, f func(held []FlowMarker) error) error {
	var held []FlowMarker
	for _, note := range notes {
		file, err := os.Open(s.vacatedPath(note))
		if err != nil {
			continue
		}
		defer file.Close()
		lockErr := unix.Flock(int(file.Fd()), unix.LOCK_SH|unix.LOCK_NB)
		_, statErr := os.Stat(file.Name())
		if lockErr == nil && statErr == nil {
			held = append(held, note)
		}
	}
	return f(held)
}

// RemoveFlowMarkers removes notes, and waits for whoever holds one. It gives up on a process
// that has been stopped, which would otherwise hold up an ADD for ever.
func (s Store) RemoveFlowMarkers(notes []FlowMarker) (err error) {
	const patience = 2 * time.Second
	deadline := time.Now().Add(patience)
	for _, note := range notes {
		err = errors.Join(err, removeUnderLock(s.vacatedPath(note), deadline))
	}
	return s.IOError(err)
}

func removeUnderLock(path string, deadline time.Time) error {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer file.Close()
	for time.Now().Before(deadline) {
		err := unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		if !errors.Is(err, unix.EWOULDBLOCK) {
			break
		}
		time.Sleep(time.Millisecond)
	}
	err = os.Remove(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
