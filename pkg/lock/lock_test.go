package lock_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"nomad-bridge-cni/pkg/lock"
)

const holderVariable = "LOCK_TEST_HOLD"

func TestMain(m *testing.M) {
	if path := os.Getenv(holderVariable); path != "" {
		fmt.Fprintln(os.Stderr, holdWithChild(path))
		os.Exit(1)
	}
	os.Exit(m.Run())
}

// holdWithChild takes the lock and starts a child that echoes standard input.
func holdWithChild(path string) error {
	held, err := lock.Try(path)
	if err != nil {
		return err
	}
	defer held.Release()
	child := exec.CommandContext(context.Background(), "cat")
	child.Stdin, child.Stdout = os.Stdin, os.Stdout
	return child.Run()
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func acquire(t *testing.T, path string) *lock.Lock {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	l, err := lock.Acquire(ctx, path)
	must(t, err)
	return l
}

func wantHeld(t *testing.T, path string) {
	t.Helper()
	if _, err := lock.Try(path); !errors.Is(err, lock.ErrHeld) {
		t.Fatalf("Try: got %v, want ErrHeld", err)
	}
}

func TestReleaseKeepsAPrivateFileAndRemoveDoesNot(t *testing.T) {
	path := filepath.Join(t.TempDir(), "lock")
	l := acquire(t, path)
	wantHeld(t, path)
	l.Release()
	if info, err := os.Stat(path); err != nil || info.Mode().Perm() != 0o600 {
		t.Fatalf("after Release: %v, %v", info, err)
	}
	acquire(t, path).Remove()
	if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
		t.Fatalf("after Remove: %v", err)
	}
}

func TestAbandonedWaitDoesNotKeepTheLock(t *testing.T) {
	path := filepath.Join(t.TempDir(), "lock")
	l := acquire(t, path)
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err := lock.Acquire(ctx, path)
	if !errors.Is(err, lock.ErrHeld) || !strings.Contains(err.Error(), path) || ctx.Err() == nil {
		t.Fatalf("got %v, want ErrHeld with the path once the context has ended", err)
	}
	l.Release()
	// The abandoned wait is still queued in the kernel, and gets the lock meanwhile.
	time.Sleep(50 * time.Millisecond)
	acquire(t, path).Release()
}

func TestMissingDirectoryIsNotContention(t *testing.T) {
	_, err := lock.Try(filepath.Join(t.TempDir(), "missing", "lock"))
	if !errors.Is(err, fs.ErrNotExist) || errors.Is(err, lock.ErrHeld) {
		t.Fatalf("got %v", err)
	}
}

func TestChildOfAKilledHolderDoesNotKeepTheLock(t *testing.T) {
	path := filepath.Join(t.TempDir(), "lock")
	// The pipes are ours, since those of os/exec close when the holder ends.
	stdin, toChild, err := os.Pipe()
	must(t, err)
	defer toChild.Close()
	fromChild, stdout, err := os.Pipe()
	must(t, err)
	defer fromChild.Close()
	must(t, fromChild.SetReadDeadline(time.Now().Add(30*time.Second)))

	holder := exec.CommandContext(t.Context(), "/proc/self/exe")
	holder.Env = append(os.Environ(), holderVariable+"="+path)
	holder.Stdin, holder.Stdout, holder.Stderr = stdin, stdout, os.Stderr
	must(t, errors.Join(holder.Start(), stdin.Close(), stdout.Close()))
	childAnswers := func() {
		t.Helper()
		_, err := toChild.WriteString("ping\n")
		must(t, err)
		_, err = bufio.NewReader(fromChild).ReadString('\n')
		must(t, err)
	}

	childAnswers()
	wantHeld(t, path)
	must(t, holder.Process.Kill())
	_ = holder.Wait()
	childAnswers()
	acquire(t, path).Release()
}

func TestRemoveUnderContentionStillExcludes(t *testing.T) {
	path := filepath.Join(t.TempDir(), "lock")
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var holders atomic.Int32
	var wg sync.WaitGroup
	for worker := range 8 {
		wg.Go(func() {
			for round := range 40 {
				l, err := lock.Acquire(ctx, path)
				if err != nil {
					t.Error(err)
					return
				}
				if n := holders.Add(1); n != 1 {
					t.Errorf("%d holders at once", n)
				}
				time.Sleep(100 * time.Microsecond)
				holders.Add(-1)
				if (worker+round)%3 == 0 {
					l.Release()
				} else {
					l.Remove()
				}
			}
		})
	}
	wg.Wait()
}
