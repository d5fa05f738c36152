package ledger

import (
	"context"
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/pkg/lock"
)

// The kernel counts every nftables transaction, and a count that has moved makes the next call compare
// everything. A transaction that changes only elements which are never compared should not. So one
// file counts those, and is its own lock, under which both counts move together.
//
// That count can only fall short, as when a process is killed or the file is lost. This costs one comparison.

// unstampedPatience bounds the wait for that lock, which is held for one transaction.
const unstampedPatience = time.Second

func (s Store) unstampedPath() string { return filepath.Join(s.Dir, "unstamped") }

func (s Store) lockUnstamped(ctx context.Context) (held *lock.Lock, count uint32, err error) {
	ctx, cancel := context.WithTimeout(ctx, unstampedPatience)
	defer cancel()
	held, err = lock.Acquire(ctx, s.unstampedPath())
	if err != nil {
		return nil, 0, err
	}
	data, _ := files.ReadRaw(s.unstampedPath())
	if len(data) == 4 {
		count = binary.BigEndian.Uint32(data)
	}
	return held, count, nil
}

// CommitUnstamped runs write, whose nftables transactions must change nothing that a comparison looks at.
// It needs no host lock, and leaves the digest true.
func (s Store) CommitUnstamped(ctx context.Context, write func() (commits uint32, err error)) error {
	held, count, err := s.lockUnstamped(ctx)
	if err != nil {
		_, err = write()
		return err
	}
	defer held.Release()
	commits, err := write()
	_ = files.WriteRaw(s.unstampedPath(), 0, binary.BigEndian.AppendUint32(nil, count+commits))
	return err
}

// WithUnstamped returns the kernel's count of transactions, and how many of those were made by CommitUnstamped.
func (s Store) WithUnstamped(ctx context.Context, readGeneration func() (uint32, error)) (generation, unstamped uint32, err error) {
	// In this order, a missing file proves that the generation includes none.
	generation, err = readGeneration()
	if _, statErr := os.Stat(s.unstampedPath()); err != nil || errors.Is(statErr, fs.ErrNotExist) {
		return generation, 0, err
	}
	held, unstamped, err := s.lockUnstamped(ctx)
	if err != nil {
		return generation, 0, err
	}
	defer held.Release()
	generation, err = readGeneration()
	return generation, unstamped, err
}
