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

// FlowMarker says that an address may still have tracked flows of a container that is leaving it.
// A teardown writes the marker before it frees the address. Whoever deletes the flows removes the
// marker: the teardown, its helper process, or the ADD of the next owner.
//
// That ADD returns only when the marker is gone. So as long as the marker exists, no flow of the
// address is the next owner's. The marker is an empty file, and is its own lock.
type FlowMarker struct {
	Addr netip.Addr
	// Tag is that of the leaving attachment. Two may leave one address within a moment.
	Tag string
}

const markerSeparator = "@"

func (s Store) markerPath(m FlowMarker) string {
	return filepath.Join(s.backlogDir(), m.Addr.String()+markerSeparator+m.Tag)
}

// PutFlowMarker writes a marker. It needs no lock.
func (s Store) PutFlowMarker(m FlowMarker) error {
	if err := s.createBacklogDir(); err != nil {
		return err
	}
	return s.IOError(files.WriteRaw(s.markerPath(m), unix.O_CREAT, nil))
}

// FlowMarkersOn returns the markers on any of the addresses.
func (s Store) FlowMarkersOn(addrs []netip.Addr) (markers []FlowMarker) {
	list, _ := files.Names(s.backlogDir()) // without the directory there is none
	for _, name := range list {
		text, tag, _ := strings.Cut(name, markerSeparator)
		addr, err := netip.ParseAddr(text)
		if err == nil && slices.Contains(addrs, addr) {
			markers = append(markers, FlowMarker{Addr: addr, Tag: tag})
		}
	}
	return markers
}

// HoldFlowMarkers passes to work those of the markers that still exist, and keeps RemoveFlowMarkers
// from returning for them meanwhile. A next owner's ADD may wait for work, so that must be brief.
func (s Store) HoldFlowMarkers(markers []FlowMarker, work func(held []FlowMarker) error) error {
	var held []FlowMarker
	for _, marker := range markers {
		file, err := os.Open(s.markerPath(marker))
		if err != nil {
			continue
		}
		defer file.Close()
		lockErr := tryLock(file, unix.LOCK_SH)
		// The marker may have been removed between the open and the lock.
		_, statErr := os.Stat(file.Name())
		if lockErr == nil && statErr == nil {
			held = append(held, marker)
		}
	}
	return work(held)
}

// RemoveFlowMarkers removes markers, and waits for whoever holds one. It gives up waiting for a
// process that has been stopped, which would otherwise hold up an ADD for ever.
func (s Store) RemoveFlowMarkers(markers []FlowMarker) (err error) {
	const patience = 2 * time.Second
	deadline := time.Now().Add(patience)
	for _, marker := range markers {
		err = errors.Join(err, removeUnderLock(s.markerPath(marker), deadline))
	}
	return s.IOError(err)
}

// removeUnderLock removes a file once it has its lock, or else at the deadline.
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
		err := tryLock(file, unix.LOCK_EX)
		if !errors.Is(err, unix.EWOULDBLOCK) {
			break
		}
		time.Sleep(time.Millisecond)
	}
	return removeIfExists(path)
}
