package ledger

// The tests reach the file formats without a directory through these.
var (
	EncodeRecord, DecodeRecord = encodeRecord, decodeRecord
	EncodeDigest, DecodeDigest = (*Digest).encode, decodeDigest
)
