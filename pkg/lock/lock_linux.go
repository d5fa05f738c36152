package lock

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/alexflint/go-filemutex"
	"golang.org/x/sys/unix"
)

// Lock is a held lock. End it with one call of Release or Remove.
type Lock struct {
	file  *os.File
	mutex *filemutex.FileMutex
}

// Acquire waits for the lock at path, creating the file if need be. When ctx
// ends first, the error wraps ErrHeld.
//
// Whoever can read a lock file can hold it, so keep it in a private directory.
func Acquire(ctx context.Context, path string) (*Lock, error) {
	for {
		l, err := open(path)
		if err == nil {
			err = l.take(ctx)
		}
		if err != nil {
			return nil, fmt.Errorf("lock %s: %w", path, err)
		}
		if l.linked() {
			return l, nil
		}
		// The previous holder called Remove, so this file excludes nobody.
		l.Release()
	}
}

// Try takes the lock at path if it is free, and otherwise returns ErrHeld.
func Try(path string) (*Lock, error) {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return Acquire(ctx, path)
}

// Release frees the lock and leaves its file.
func (l *Lock) Release() {
	// Closing a read-only descriptor frees the lock whatever it returns.
	_ = l.mutex.Close()
	_ = l.file.Close()
}

// Remove frees the lock and deletes its file. It is safe only if every user
// of the file goes through this package.
func (l *Lock) Remove() {
	_ = os.Remove(l.file.Name()) // a file that stays is simply used again
	l.Release()
}

// take locks l, or arranges for it to be closed and returns the reason.
func (l *Lock) take(ctx context.Context) error {
	err := l.mutex.TryLock()
	if errors.Is(err, filemutex.AlreadyLocked) {
		if ctx.Err() == nil {
			return l.wait(ctx)
		}
		err = ErrHeld
	}
	if err != nil {
		l.Release()
	}
	return err
}

// wait queues in the kernel, which is fairer and quicker than polling.
func (l *Lock) wait(ctx context.Context) error {
	done := make(chan error, 1)
	go func() {
		err := l.mutex.Lock()
		for errors.Is(err, unix.EINTR) {
			err = l.mutex.Lock()
		}
		done <- err
	}()
	select {
	case err := <-done:
		if err != nil {
			l.Release()
		}
		return err
	case <-ctx.Done():
		// flock cannot be cancelled: let go of the lock when it arrives.
		go func() {
			<-done
			l.Release()
		}()
		return ErrHeld
	}
}

// linked reports whether the path still leads to the locked file.
func (l *Lock) linked() bool {
	held, err := l.file.Stat()
	if err != nil {
		return false
	}
	named, err := os.Stat(l.file.Name())
	return err == nil && os.SameFile(held, named)
}
