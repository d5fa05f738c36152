package journal

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"strconv"

	"nomad-bridge-cni/internal/nomad"
)

// shards is how many folders the records are spread over. Each has one change marker.
const shards = 32

// Store holds the variables.
type Store interface {
	nomad.Store
	// Put writes whatever the variable's index is, and returns the new one.
	Put(ctx context.Context, path string, items map[string]string) (uint64, error)
	// Await is List, once something may have changed since the call that returned the index after.
	Await(ctx context.Context, prefix string, after uint64) (indexes map[string]uint64, index uint64, err error)
	// AwaitVariable is the same for Read.
	AwaitVariable(ctx context.Context, path string, after uint64) (v nomad.Variable, index uint64, err error)
}

// Channel is the variables below one directory. It has no state.
type Channel struct {
	// Store is answered by the leader. AnyServer is the same store as any server has it, which may lag.
	// If it is nil, Store stands in.
	Store, AnyServer Store
	// Dir ends with a slash.
	Dir  string
	Rand *rand.Rand
	// Readers is how many variables may be read at once.
	Readers int
}

// Open returns the channel below a directory.
func Open(client *nomad.Client, dir string) Channel {
	jitter := rand.New(rand.NewPCG(rand.Uint64(), rand.Uint64())) //nolint:gosec // this only parts rivals
	return Channel{Store: client, AnyServer: client.AnyServer(), Dir: dir, Rand: jitter, Readers: 4}
}

// Key is the place of one record in a channel. The zero value is that of none.
type Key struct{ shard, name string }

// KeyOf returns the key of the record with a name. The number decides its shard.
func KeyOf(name string, number uint64) Key { return Key{fmt.Sprintf("%02d", number%shards), name} }

// Path returns the variable of a record.
func (c Channel) Path(k Key) string { return c.shardDir(k.shard) + k.name }

// RecordsDir starts the path of every record.
func (c Channel) RecordsDir() string { return c.Dir + "nodes/" }

func (c Channel) shardDir(shard string) string { return c.RecordsDir() + shard + "/" }

// Nearest returns the store that any server answers.
func (c Channel) Nearest() Store { return cmp.Or(c.AnyServer, c.Store) }

// askAtLeast asks any server, and then the leader if that server has not yet reached an index. The leader's
// answer is older too if all servers have gone back in time.
func askAtLeast[T any](c Channel, least uint64, ask func(Store) (T, uint64, error)) (T, uint64, error) {
	answer, index, err := ask(c.Nearest())
	if err == nil && index < least {
		return ask(c.Store)
	}
	return answer, index, err
}

// ReadAtLeast reads a variable that is known to have had an index. It asks the leader only if another server lags.
func (c Channel) ReadAtLeast(ctx context.Context, path string, index uint64) (nomad.Variable, error) {
	v, _, err := askAtLeast(c, index, func(store Store) (nomad.Variable, uint64, error) {
		v, err := store.Read(ctx, path)
		return v, v.Index, err
	})
	return v, err
}

// Touch writes a variable with a nonce, since its index need not rise for the same items.
func (c Channel) Touch(ctx context.Context, path string, items map[string]string) (uint64, error) {
	items["nonce"] = strconv.FormatUint(c.Rand.Uint64(), 36)
	return c.Store.Put(ctx, path, items)
}
