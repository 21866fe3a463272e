#pragma once

/* Generated from the Rust side by tests/header.rs. */

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

typedef enum RustmxEntryKind {
  RUSTMX_ENTRY_KIND_BLOCKS,
  RUSTMX_ENTRY_KIND_LOOP,
  RUSTMX_ENTRY_KIND_END_LOOP,
} RustmxEntryKind;

typedef enum RustmxEnding {
  RUSTMX_ENDING_SENT,
  RUSTMX_ENDING_RECEIVED,
  RUSTMX_ENDING_TRUNCATED,
  RUSTMX_ENDING_CANCELLED,
  RUSTMX_ENDING_FAILED,
} RustmxEnding;

typedef enum RustmxProbed {
  RUSTMX_PROBED_NOTHING,
  RUSTMX_PROBED_FOUND,
  RUSTMX_PROBED_SOURCE_FAILED,
} RustmxProbed;

typedef enum RustmxVerdict {
  RUSTMX_VERDICT_DONE,
  RUSTMX_VERDICT_RANGE,
  RUSTMX_VERDICT_SYNC,
  RUSTMX_VERDICT_FLAVOR,
  RUSTMX_VERDICT_NOT_ATTACHED,
  RUSTMX_VERDICT_TYPE,
  RUSTMX_VERDICT_NO_MEMORY,
  RUSTMX_VERDICT_FAILED,
} RustmxVerdict;

typedef enum RustmxDeed {
  RUSTMX_DEED_PUT,
  RUSTMX_DEED_GET,
  RUSTMX_DEED_ACCUMULATE,
  RUSTMX_DEED_FETCH,
  RUSTMX_DEED_COMPARE_SWAP,
} RustmxDeed;

typedef enum RustmxWindowFlavor {
  RUSTMX_WINDOW_FLAVOR_CREATED,
  RUSTMX_WINDOW_FLAVOR_ALLOCATED,
  RUSTMX_WINDOW_FLAVOR_DYNAMIC,
} RustmxWindowFlavor;

typedef struct RustmxCounter {
  const char *name;
  bool is_peak;
} RustmxCounter;

typedef struct RustmxAccelerator {
  int (*is_on_gpu)(size_t address);
  int (*new_stream)(size_t *stream);
  int (*new_event)(size_t *event);
  int (*pin)(size_t address, size_t len);
  int (*copy)(size_t stream, size_t to, bool to_gpu, size_t from, bool from_gpu, size_t len);
  int (*record)(size_t event, size_t stream);
  int (*has_happened)(size_t event);
} RustmxAccelerator;

typedef struct RustmxSetting {
  const char *name;
  const char *fallback;
  const char *help;
} RustmxSetting;

typedef struct RustmxTrouble {
  char text[2048];
} RustmxTrouble;

typedef struct RustmxJob {
  uint64_t name;
  const char *node;
  const char *folder;
  size_t size;
  size_t local_rank;
  size_t local_size;
  bool spans_nodes;
  bool starts_together;
  bool crowded;
  bool threaded;
  bool (*watch_memory)(void);
  bool (*readers_admitted)(void);
  const char *const *settings;
} RustmxJob;

typedef struct RustmxLayout {
  uint64_t *note;
  size_t entries;
  ptrdiff_t extent;
  size_t size;
  size_t gpu;
} RustmxLayout;

typedef struct RustmxEntry {
  enum RustmxEntryKind kind;
  ptrdiff_t offset;
  size_t len;
  size_t count;
  ptrdiff_t stride;
} RustmxEntry;

typedef struct RustmxHost {
  int (*send_and_wait)(uint32_t peer, uint32_t context, uint32_t source, int32_t tag, uint8_t *base, size_t len);
  size_t (*pack)(struct RustmxLayout *layout, uint8_t *out, size_t len);
  void (*unpack)(struct RustmxLayout *layout, const uint8_t *bytes, size_t len);
  struct RustmxEntry (*entry)(struct RustmxLayout *layout, size_t index);
  size_t (*address)(uint64_t name, uint8_t *out, size_t room);
  void (*describe)(uint64_t name, char *out, size_t room);
  uint64_t (*member)(void *communicator, bool local, uint32_t rank);
  void (*communicator_name)(void *communicator, char *out, size_t room);
  const char *(*collective)(int32_t tag);
  bool (*is_finalizing)(void);
} RustmxHost;

typedef struct RustmxCommunicator {
  void *handle;
  uint32_t rank;
  uint32_t remote_size;
  uint32_t local_size;
} RustmxCommunicator;

typedef struct RustmxLabel {
  uint32_t context;
  uint32_t source;
  int32_t tag;
} RustmxLabel;

typedef struct RustmxData {
  uint8_t *base;
  size_t len;
  struct RustmxLayout *layout;
} RustmxData;

typedef struct RustmxStatus {
  uint32_t source;
  int32_t tag;
  size_t len;
} RustmxStatus;

typedef struct RustmxRequest {
  uint64_t id;
  bool (*at_once)(struct RustmxRequest *request, struct RustmxStatus status);
  bool (*end)(struct RustmxRequest *request, enum RustmxEnding ending, struct RustmxStatus status, bool in_progress);
} RustmxRequest;

typedef struct RustmxWindow {
  uint32_t id;
  void *communicator;
} RustmxWindow;

typedef struct RustmxTarget {
  uint32_t rank;
  ptrdiff_t place;
  size_t count;
  size_t size;
  ptrdiff_t low;
  ptrdiff_t high;
  ptrdiff_t extent;
  struct RustmxLayout *layout;
} RustmxTarget;

typedef struct RustmxOrder {
  enum RustmxDeed deed;
  uint8_t operator_;
  uint8_t element_kind;
  uint8_t element_len;
  struct RustmxTarget target;
  struct RustmxData data;
  const struct RustmxData *compare;
  struct RustmxData result;
  struct RustmxRequest *request;
} RustmxOrder;

typedef struct RustmxWindowPart {
  enum RustmxWindowFlavor flavor;
  uint32_t rank;
  uint32_t ranks;
  uint64_t name;
  uint8_t *base;
  size_t size;
  uint32_t unit;
  bool single_intrinsic;
} RustmxWindowPart;

typedef struct RustmxWindowHost {
  bool (*poll)(void);
  int (*all_gather)(void *communicator, const uint8_t *ours, size_t len, uint8_t *all);
  int (*barrier)(void *communicator);
  void (*reduce)(uint8_t operator, uint8_t kind, const uint8_t *from, uint8_t *into, size_t len);
} RustmxWindowHost;

struct RustmxCounter rustmx_counter(size_t index);

uint64_t rustmx_counter_value(size_t index, bool running);

bool rustmx_start_gpus(const char *const *texts, const char *vendor, const struct RustmxAccelerator *accelerator);

size_t rustmx_locate(const uint8_t *address);

size_t rustmx_setting_count(void);

struct RustmxSetting rustmx_setting(size_t index);

uint16_t rustmx_priority(const char *const *texts, struct RustmxTrouble *trouble);

void rustmx_check_name(const char *name);

bool rustmx_resembles_priority(const char *name, struct RustmxTrouble *trouble);

void rustmx_held_warnings(struct RustmxTrouble *warnings);

void rustmx_release_warnings(const char *said);

bool rustmx_has_network(const char *const *texts);

void rustmx_memory_released(size_t address, size_t len);

bool rustmx_start(const struct RustmxJob *job,
                  const struct RustmxHost *host,
                  bool (*publish)(const uint8_t *address, size_t len),
                  struct RustmxTrouble *trouble);

void rustmx_expect(uint64_t first, size_t count);

bool rustmx_takes_shortcut(const char *const *texts, const char *obstacle);

void rustmx_allow_threads(void);

void rustmx_stop(bool (*outlives_us)(uint64_t name));

uint32_t rustmx_peer(uint64_t name);

bool rustmx_open_context(uint32_t context, struct RustmxCommunicator communicator);

void rustmx_close_context(uint32_t context);

int rustmx_progress(void);

void rustmx_drain(void);

bool rustmx_try_send(uint32_t peer, uint32_t context, uint32_t source, int32_t tag, const uint8_t *base, size_t len);

bool rustmx_try_send_packed(uint32_t peer, struct RustmxLabel label, const struct RustmxData *data);

void rustmx_pack(const struct RustmxData *data, uint8_t *out);

int rustmx_send_bytes(uint32_t peer, uint32_t context, uint32_t source, int32_t tag, uint8_t *base, size_t len);

void rustmx_send(uint32_t peer,
                 struct RustmxLabel label,
                 bool synchronous,
                 const struct RustmxData *data,
                 struct RustmxRequest *request);

void rustmx_detach(const struct RustmxRequest *request);

void rustmx_prepare(const uint32_t *peer, const struct RustmxData *data);

void rustmx_receive(struct RustmxLabel label, const struct RustmxData *data, struct RustmxRequest *request);

int rustmx_receive_bytes(uint32_t context,
                         uint32_t source,
                         int32_t tag,
                         uint8_t *base,
                         size_t len,
                         struct RustmxRequest *request);

void rustmx_receive_claimed(uint64_t message, const struct RustmxData *data, struct RustmxRequest *request);

enum RustmxProbed rustmx_probe(struct RustmxLabel label, struct RustmxStatus *status, uint64_t *message);

void rustmx_cancel(const struct RustmxRequest *request, bool is_send);

enum RustmxVerdict rustmx_window_issue(const struct RustmxWindow *window, const struct RustmxOrder *order);

int rustmx_window_progress(void);

void rustmx_explain_verdict(void);

enum RustmxVerdict rustmx_window_create(struct RustmxWindow *window,
                                        struct RustmxWindowPart *part,
                                        const struct RustmxWindowHost *host);

enum RustmxVerdict rustmx_window_free(const struct RustmxWindow *window);

enum RustmxVerdict rustmx_window_attach(const struct RustmxWindow *window, uint8_t *base, size_t len);

enum RustmxVerdict rustmx_window_detach(const struct RustmxWindow *window, const uint8_t *base);

enum RustmxVerdict rustmx_window_fence(const struct RustmxWindow *window, bool opens);

enum RustmxVerdict rustmx_window_open(const struct RustmxWindow *window,
                                      bool exposes,
                                      const uint32_t *ranks,
                                      size_t count,
                                      bool unchecked);

enum RustmxVerdict rustmx_window_complete(const struct RustmxWindow *window);

enum RustmxVerdict rustmx_window_wait(const struct RustmxWindow *window, int *is_over);

enum RustmxVerdict rustmx_window_lock(const struct RustmxWindow *window, int32_t rank, bool exclusive, bool unchecked);

enum RustmxVerdict rustmx_window_unlock(const struct RustmxWindow *window, int32_t rank);

enum RustmxVerdict rustmx_window_flush(const struct RustmxWindow *window, int32_t rank, bool locally);

void rustmx_window_sync(const struct RustmxWindow *window);
