package inquiry

import (
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"

	"nomad-bridge-cni/internal/nomad"
)

// The items of an answer's variable.
const (
	// askedItem is the index that the question's variable had before the agent began to answer.
	askedItem = "asked"
	// replyItem is a reply, as gzipped JSON in base64.
	replyItem = "reply"
)

const (
	// largestItem leaves room in the variable for the keys and the index.
	largestItem = nomad.MaxSize - 100
	// largestReply bounds the JSON, and so the memory that an asker needs for one answer.
	largestReply = 2 << 20
)

// Node is who has answered.
type Node struct {
	// ID tells the nodes apart, until they reboot. Name is the host name.
	ID   string `json:"id"`
	Name string `json:"name"`
	// Release is that of the agent.
	Release string `json:"release"`
	// Client is the ID by which Nomad knows the machine, or empty if no client runs there.
	Client string `json:"client,omitempty"`
	// Records are the paths of the variables that stand for this node.
	Records []string `json:"records,omitempty"`
}

// reply is one node's answer to one question.
type reply[T any] struct {
	Node Node `json:"node"`
	// Error says why there is no Value.
	Error string `json:"error,omitempty"`
	// Shortened means that Value is only a part of the answer.
	Shortened bool `json:"shortened,omitempty"`
	Value     T    `json:"value,omitzero"`
}

func topicDir(topic string) string { return answersDir + topic + "/" }

var errTooLarge = errors.New("its answer is too large for a variable")

// sum tells two replies apart, at far less cost than packing them.
func (r reply[T]) sum() [sha256.Size]byte {
	text, _ := json.Marshal(r) // pack reports this error.
	return sha256.Sum256(text)
}

// pack returns the item for a reply. If that is too large, the reply has a shorter value, or else an error.
func (r reply[T]) pack() (string, error) {
	for {
		item, err := encode(r)
		if err == nil {
			return item, nil
		}
		shortener, canShorten := any(r.Value).(Shortener[T])
		if canShorten && errors.Is(err, errTooLarge) {
			r.Value, r.Shortened = shortener.Shorter()
		}
		if !r.Shortened || !errors.Is(err, errTooLarge) {
			return encode(reply[T]{Node: r.Node, Error: err.Error()})
		}
	}
}

func encode[T any](r reply[T]) (string, error) {
	text, err := json.Marshal(r)
	if err != nil {
		return "", err
	}
	if len(text) > largestReply {
		return "", errTooLarge
	}
	var packed bytes.Buffer
	packer := gzip.NewWriter(&packed)
	_, err = packer.Write(text)
	if err := errors.Join(err, packer.Close()); err != nil {
		return "", err
	}
	item := base64.StdEncoding.EncodeToString(packed.Bytes())
	if len(item) > largestItem {
		return "", errTooLarge
	}
	return item, nil
}

func itemsOf(asked uint64, item string) map[string]string {
	return map[string]string{askedItem: strconv.FormatUint(asked, 10), replyItem: item}
}

// askedAt returns 0 for a variable that holds no answer.
func askedAt(v nomad.Variable) uint64 {
	index, _ := strconv.ParseUint(v.Items[askedItem], 10, 64)
	return index
}

func decode[T any](v nomad.Variable) (r reply[T], err error) {
	unpacker, err := gzip.NewReader(base64.NewDecoder(base64.StdEncoding, strings.NewReader(v.Items[replyItem])))
	if err == nil {
		err = json.NewDecoder(io.LimitReader(unpacker, largestReply)).Decode(&r)
	}
	if err != nil {
		return r, fmt.Errorf("its answer cannot be read: %w", err)
	}
	return r, nil
}
