package journal

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"nomad-bridge-cni/internal/feature/clusteripam/pool"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/pkg/lock"
)

// format is the version of the files.
const format = 1

// writer syncs: a lease outlives a power cut, so the note of it must too.
var writer = files.Locked{Suffix: ".new", Sync: true}

// Dir is the directory of one network's journal.
type Dir string

type file struct {
	Version int `json:"version"`
	*pool.Claim
}

// Create makes the directories.
func (d Dir) Create() error {
	for _, sub := range []string{"live", "withdrawn", "locks"} {
		if err := os.MkdirAll(filepath.Join(string(d), sub), 0o700); err != nil {
			return cnierr.IO.Errorf("ipam.dataDir: %w; name a directory that can be written", err)
		}
	}
	return nil
}

// key returns a name for the attachment that is safe in a path, whatever its IDs hold.
func key(a pool.Attachment) string {
	return fmt.Sprintf("%.16x", sha256.Sum256([]byte(a.ContainerID+"\x00"+a.IfName)))
}

func (d Dir) livePath(a pool.Attachment) string {
	return filepath.Join(string(d), "live", key(a)+".json")
}

func (d Dir) withdrawnPath(claim string) string {
	return filepath.Join(string(d), "withdrawn", filepath.Base(claim)+".json")
}

// Lock waits until no other call is at work on the attachment.
func (d Dir) Lock(ctx context.Context, a pool.Attachment) (*lock.Lock, error) {
	return lock.Acquire(ctx, d.lockPath(a))
}

// TryLock is Lock without the wait.
func (d Dir) TryLock(a pool.Attachment) (*lock.Lock, error) { return lock.Try(d.lockPath(a)) }

func (d Dir) lockPath(a pool.Attachment) string { return filepath.Join(string(d), "locks", key(a)) }

func read(path string) (*pool.Claim, error) {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, cnierr.IO.Wrap(err)
	}
	f := file{Claim: &pool.Claim{}}
	err = json.Unmarshal(data, &f)
	switch {
	case f.Version > format:
		return nil, cnierr.Decode.Errorf("%s has format version %d, and this release knows %d; upgrade the plugin", path, f.Version, format)
	case err != nil || f.Version != format || !f.Held():
		return nil, cnierr.Decode.Errorf("%s is damaged; remove it, and look for its lease with `nomad-cluster-ipam list`", path)
	}
	return f.Claim, nil
}

// Live returns an attachment's claim, or nil.
func (d Dir) Live(a pool.Attachment) (*pool.Claim, error) { return read(d.livePath(a)) }

// Save writes a live claim. It needs the attachment's lock.
func (d Dir) Save(claim *pool.Claim) error {
	data, err := json.Marshal(file{format, claim})
	if err != nil {
		return err
	}
	return cnierr.IO.Wrap(writer.Write(d.livePath(claim.Holder.Attachment), data))
}

// Withdraw gives up an attachment's claim. It needs the attachment's lock.
func (d Dir) Withdraw(a pool.Attachment) error {
	writer.RemoveTemp(d.livePath(a))
	claim, err := d.Live(a)
	if claim == nil && err == nil {
		return nil
	}
	// A file that cannot be read must not fail a DEL. Withdrawn keeps reporting it.
	name := "unreadable-" + rand.Text()
	if claim != nil {
		name = claim.Holder.Claim
	}
	// The file is made newer than all withdrawn ones, since the clock may have been set back. That
	// may fail, because the order only says which claim is settled first.
	if earlier, _ := d.files("withdrawn"); len(earlier) > 0 {
		_ = os.Chtimes(d.livePath(a), time.Time{}, earlier[0].ModTime().Add(time.Second))
	}
	return cnierr.IO.Wrap(os.Rename(d.livePath(a), d.withdrawnPath(name)))
}

// Forget removes a withdrawn claim that is settled.
func (d Dir) Forget(claim *pool.Claim) error {
	if err := os.Remove(d.withdrawnPath(claim.Holder.Claim)); !errors.Is(err, fs.ErrNotExist) {
		return cnierr.IO.Wrap(err)
	}
	return nil
}

// AllLive returns the live claims that can be read, and an error for the rest.
func (d Dir) AllLive() ([]*pool.Claim, error) { return d.list("live") }

// Withdrawn is AllLive for withdrawn claims. The last to be withdrawn comes first.
func (d Dir) Withdrawn() ([]*pool.Claim, error) { return d.list("withdrawn") }

func (d Dir) list(sub string) (claims []*pool.Claim, err error) {
	files, err := d.files(sub)
	for _, file := range files {
		claim, readErr := read(filepath.Join(string(d), sub, file.Name()))
		err = errors.Join(err, readErr)
		if claim != nil {
			claims = append(claims, claim)
		}
	}
	return claims, err
}

// files returns the claims' files in a subdirectory, last modified first.
func (d Dir) files(sub string) (files []fs.FileInfo, err error) {
	entries, err := os.ReadDir(filepath.Join(string(d), sub))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		info, infoErr := entry.Info()
		switch {
		case errors.Is(infoErr, fs.ErrNotExist): // another call has removed the file since
		case infoErr != nil:
			err = errors.Join(err, infoErr)
		case strings.HasSuffix(entry.Name(), ".json"):
			files = append(files, info)
		}
	}
	slices.SortStableFunc(files, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	return files, err
}
